"""Thin Prefect tasks, one for each stage. They pass paths and small records, never frames. Private."""
