"""What HTTP and gRPC share: tensors, metadata, limits and error messages."""
