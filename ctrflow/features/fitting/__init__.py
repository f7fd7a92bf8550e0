"""Learning vocabularies, scalers, buckets and statistics from the training rows."""
