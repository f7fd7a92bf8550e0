"""Reading shards, and turning their rows into batches."""
