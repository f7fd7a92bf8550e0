"""The stored model, and scoring with it. docs/architecture.md gives the format. Private."""
