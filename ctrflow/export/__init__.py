"""The stages from trained weights to a bundle: partial-sum caches, the ONNX graph and the parity check.

Private.
"""
