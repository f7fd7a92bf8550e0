"""Finding the rows that a model has not yet been trained on."""
