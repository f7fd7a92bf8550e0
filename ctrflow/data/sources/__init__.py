"""Finding a config's raw files, on this machine or at a URL."""
