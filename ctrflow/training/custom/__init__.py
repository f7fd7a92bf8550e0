"""Importing and checking a user's own model."""
