"""The model server's HTTP routes."""
