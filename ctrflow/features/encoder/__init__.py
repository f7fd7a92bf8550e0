"""Turning checked rows into model inputs, for tables and for requests."""
