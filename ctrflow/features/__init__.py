"""Features: their operators, the engines that fit them, and the encoder that applies them. Private."""
