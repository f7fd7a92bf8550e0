"""A canary as an A/B test: its two arms in the request log, and whether one of them has won."""
