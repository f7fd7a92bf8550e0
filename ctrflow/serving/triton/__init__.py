"""Running a bundle in Triton Inference Server."""
