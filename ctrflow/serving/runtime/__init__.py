"""The server's processes: a supervisor, and workers that batch and score requests."""
