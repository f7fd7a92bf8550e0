"""Following the registry, and trying a challenger on live traffic."""
