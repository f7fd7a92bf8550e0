"""Measures of how good a model's scores are."""
