"""Texts on a GPU: hashing, comparing, joining, grouping, searching and sorting them, for preprocessing."""
