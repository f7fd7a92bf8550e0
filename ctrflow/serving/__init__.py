"""The model server. Its routes are public; these modules are private."""
