"""The optimisers of embedding tables and of dense parameters."""
