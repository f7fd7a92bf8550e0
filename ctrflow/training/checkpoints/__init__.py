"""What a training writes so that it can be resumed, exported or continued by a retrain."""
