"""The schema of a pipeline's config file. The config's keys are public, but these modules are private."""
