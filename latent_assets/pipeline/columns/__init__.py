"""A column producer knows one column: its input, its description and how to compute its rows.

A new kind of column is a module here, most simply with a `samples.SampleProducer`, and a line in
`table.STAGE_TABLE`.
"""
