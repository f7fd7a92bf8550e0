"""Guessing from a sample what each column of raw data is for. Private."""
