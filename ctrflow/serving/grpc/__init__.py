"""The model server's gRPC methods."""
