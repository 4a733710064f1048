"""A column producer knows one column: its input, its description and how to compute its rows.

A new kind of column is a module here, and a line in `table.STAGE_TABLE`.
"""
