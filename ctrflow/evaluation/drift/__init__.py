"""Comparing recent traffic with the rows that a model was evaluated on."""
