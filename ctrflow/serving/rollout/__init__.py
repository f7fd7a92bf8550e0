"""Watching the registry for new versions, and trying a challenger on live traffic."""
