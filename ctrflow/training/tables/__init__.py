"""Where tables are kept while they train: on the device, in host memory, or across processes."""
