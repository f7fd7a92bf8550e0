"""The gate, which decides whether a challenger replaces the champion."""
