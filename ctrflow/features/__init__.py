"""Fitted features, the encoder that applies them, and the engine that fits them. Private."""
