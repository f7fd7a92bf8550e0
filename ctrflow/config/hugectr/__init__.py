"""HugeCTR's JSON model files, read and checked without torch. `ctrflow.models.hugectr` builds the result."""
