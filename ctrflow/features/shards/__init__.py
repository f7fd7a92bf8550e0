"""Shards: the files of encoded rows that training reads."""
