"""Choosing where each table goes, before any is allocated."""
