"""Partial-sum caches, after GRACE (Ye et al., ASPLOS 2023). The package's modules are private.

A cache stores sums of table rows that often occur in one bag, so that pooling reads fewer rows. There are two
schemes: disjoint `clusters`, which the pipeline uses, and sums that may `overlap`. docs/cache.md explains
both.
"""

from ctrflow.cache.partial_sums import PartialSumCache

__all__ = ["PartialSumCache"]
