"""What HTTP and gRPC share: requests, tensors, metadata, limits and error messages."""
