"""The profile stage, which describes each column."""
