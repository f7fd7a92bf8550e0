"""The stages from shards to a bundle: train, cache and export. Private."""
