"""The data structures behind live features. All times in them are int64 milliseconds since 1970."""
