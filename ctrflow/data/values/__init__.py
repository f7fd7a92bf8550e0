"""Checking raw cells, and turning them into numbers, ids, times, labels and weights."""
