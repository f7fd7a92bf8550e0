"""The split stage, which divides checked rows into train, validation and test rows."""
