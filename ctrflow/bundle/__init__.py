"""Bundles, which are stored models, and scoring with them. docs/architecture.md has the format. Private."""
