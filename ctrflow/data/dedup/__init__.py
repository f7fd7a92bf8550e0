"""Finding rows that are copies of other rows."""
