"""The `ctrflow` command. Its commands and flags are public, but these modules are private."""
