"""Tables in a lake or a database, which the rest of ctrflow sees as lists of files. Start with `part`."""
