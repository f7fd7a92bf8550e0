"""Reading shards, and cutting them into batches."""
