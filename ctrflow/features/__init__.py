"""Fitted features, the encoder that applies them, and the engines that fit them. Private."""
