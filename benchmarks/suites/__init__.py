"""Each module here is a suite, which the runner finds by its name.

Its `run(bench)` yields rows, as dicts from heading to cell, and notes, as strings. Rows with the
same first heading make one table. A suite that can run on a GPU sets `ON_GPU = True`.
"""
