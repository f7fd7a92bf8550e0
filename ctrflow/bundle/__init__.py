"""Bundles, which are stored models, and scoring with them. See docs/reference/formats.md. Private."""
