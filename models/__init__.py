"""One file for each architecture, over shared layers. Private.

To add one, subclass `base.Architecture`, and list it in `ctrflow.config.model.ARCHITECTURES`.
"""
