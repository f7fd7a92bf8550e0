"""The pipeline's config file. Its keys are public; these modules are private."""
