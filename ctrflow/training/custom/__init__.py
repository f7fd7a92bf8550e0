"""Importing and checking a custom model, which is a torch module that the user wrote."""
