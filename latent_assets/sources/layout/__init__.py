"""This package describes a source, and finds where its layout is likely to be misread.

An `inventory` has the names of some files and a little of their contents, whether the files are
loose, members of an archive or rows of a Parquet file. `rules` has the table of rules that an
inventory is held against. Their functions are in `mixed_splits`, `unpacked`, `companions`,
`classes`, `numbered_folders`, `unused_labels`, `unread_captions`, `video_files` and `leftovers`.
`describing` applies the rules when a source is listed, and each shard applies them again once it
has been read whole.
"""
