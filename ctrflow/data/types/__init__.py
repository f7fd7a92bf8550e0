"""One file for each type of column."""
