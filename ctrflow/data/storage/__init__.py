"""Arrow tables on disk and in memory: partitions, keyed tables, hashes and histograms."""
