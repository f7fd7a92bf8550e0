"""Attention from one query for each row over that row's items, which lie end to end without padding."""
