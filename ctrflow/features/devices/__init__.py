"""The devices that features are fitted and applied on. Each operator is written once, for any `Device`."""
