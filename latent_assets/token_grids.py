"""This module says which grid an encoder's patch tokens form on an aspect bucket.

The encoders use the rule to size their input, and readers use it to give a row its grid back.
"""

from itertools import count

from latent_assets.conventions import Conventions

Grid = tuple[int, int]
"""A grid is a number of rows and a number of columns."""


def bucket_grid(height: int, width: int, size: int, square_side: int) -> Grid:
    """Return a bucket's grid, given that a square of `size` pixels has `square_side` tokens a side.

    A token covers as many pixels as it does in the square. Each side is rounded, with halves up.
    """
    rows = (2 * height * square_side + size) // (2 * size)
    columns = (2 * width * square_side + size) // (2 * size)
    return max(rows, 1), max(columns, 1)


def stored_grid(conventions: Conventions, tokens: int, height: int, width: int) -> Grid | None:
    """Return the grid of a stored row of `tokens` tokens, whose crop has these sides in pixels.

    The result is None for a factory's tokens, whose order only its author knows.
    """
    if conventions.get("family") == "factory":
        return None
    if "grid" in conventions:  # Every crop is resized to one square.
        rows, columns = conventions["grid"]
        return rows, columns
    patches = tokens - 1 if conventions.get("output") == "class_and_patches" else tokens
    # A timm model's grid is not known until the model runs, so the conventions cannot state it.
    # Neither side shrinks as the square's side grows, so only one grid has this many patches.
    for square_side in count(1):
        rows, columns = bucket_grid(height, width, conventions["size"], square_side)
        if rows * columns >= patches:
            break
    return (rows, columns) if rows * columns == patches else None
