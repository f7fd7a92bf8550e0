"""Encoded rows on disk, which training reads."""
