"""The back end that scores on a CPU."""
