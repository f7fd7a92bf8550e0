"""Partial-sum caches, after GRACE (Ye et al., ASPLOS 2023). The package's modules are private.

A cache stores sums of table rows that often occur in one bag, so that pooling reads fewer rows. There are two
schemes: disjoint `clusters`, which the pipeline uses, and sums that may `overlap`. `annealing` fits the
clusters, `pairing` grows the overlapping sums, and `fitting` chooses between the two. docs/cache.md is the
user's guide.
"""

from ctrflow.cache.partial_sums import PartialSumCache

__all__ = ["PartialSumCache"]
