"""The status page: what is live, how it is doing, and what needs attention. The supervisor renders it."""
