"""The model registry, which is stored in MLflow. This package is private.

`tracking` logs runs and registers versions, `versions` decides which version is the champion, and `reference`
turns a name such as `ads@champion` into a bundle's folder. Start with those three.

`moves` is the history of the aliases, which `recording` writes. `publishing` derives from it the tags and
descriptions that MLflow's UI shows.
"""
