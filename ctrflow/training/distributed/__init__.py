"""Training in several processes: starting them, and what they do together."""
