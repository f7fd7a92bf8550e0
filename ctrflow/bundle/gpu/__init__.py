"""The back end that scores on a GPU."""
