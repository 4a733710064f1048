"""Each module here defines some sections of a recipe, with their keys, types and defaults."""
