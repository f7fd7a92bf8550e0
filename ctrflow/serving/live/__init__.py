"""Keeping a server's live features current.

The *store* is a durable log of events that all workers and servers share. Each worker starts from its
bundle's state and follows that log, so a request reads its features from the worker's own memory, and is
answered even if the store is down. The log holds raw values, so it serves every version, whatever its
definitions.
"""
