"""Training the models that HugeCTR's JSON model files describe. Private."""
