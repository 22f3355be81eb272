"""pandas' and xarray's labels, which come off before a call and go back on its results."""
