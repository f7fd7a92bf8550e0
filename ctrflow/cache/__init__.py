"""Partial-sum caches, after GRACE (Ye et al., ASPLOS 2023). Its modules are private."""

from ctrflow.cache.partial_sums import PartialSumCache

__all__ = ["PartialSumCache"]
