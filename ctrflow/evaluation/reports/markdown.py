"""The helpers of `ctrflow.markdown`, for the modules that import them from here."""

from ctrflow.markdown import as_text, table

__all__ = ["as_text", "table"]
