"""Reading files and in-memory frames of each format as raw cells."""
