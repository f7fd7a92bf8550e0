"""HugeCTR's JSON model files, read and checked without torch. `ctrflow.hugectr.network` builds the result."""
