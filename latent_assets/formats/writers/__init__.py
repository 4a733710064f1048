"""Each module here writes the files of one kind of trainer. `formats/table.py` lists them."""
