"""The labels of tables and of xarray, which come off before a call and go back on its results."""
