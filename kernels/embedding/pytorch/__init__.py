"""The embedding back end in plain PyTorch, which runs on any device."""
