"""The cache stage's report, and its plots."""

import math
from pathlib import Path
from typing import ClassVar

from matplotlib.figure import Figure

from ctrflow.bundle.cpu.cache_timing import Timing
from ctrflow.records import Record, StoredRecord

PLOTS = "plots"  # the subfolder of the cache stage that holds the plots


class BudgetPoint(Record):
    """One point of the curve that shows how many reads a larger or smaller cache would save."""

    budget: float  # partial sums for each table row
    rows_saved: float  # as a share of the held-out bags' ids


class CacheSummary(Record):
    """The size and the benefit of one coder's partial-sum cache."""

    coder: int
    features: tuple[str, ...]  # the names of the bag features that share the coder, and so its cache
    is_on: bool
    extra_rows: int  # how many partial sums each of the coder's tables gets
    cluster_sizes: dict[int, int]  # how many clusters have each size
    reads_without: int  # table rows read to pool the held-out bags
    reads_with: int  # rows and sums read to pool the same bags with the cache
    curve: tuple[BudgetPoint, ...]
    timing: Timing | None  # None if the cache has no sums

    @property
    def name(self) -> str:
        """The features' names, for display."""
        return ", ".join(self.features)

    @property
    def rows_saved(self) -> float:
        """The share of reads that the cache saves, from 0 to 1."""
        return 1 - self.reads_with / self.reads_without if self.reads_without else 0.0

    @property
    def verdict(self) -> str:
        """A phrase that says whether the cache is on, and what it saves."""
        if not self.timing:
            return "off: no sum was stored"
        state = "off" if not self.is_on else "on" if self.timing.is_faster else "forced on"
        return f"{state}: {self.rows_saved:.1%} fewer rows, and lookups {self.timing.speed:.2f} times as fast"


class HostReads(Record):
    """How often the held-out bags read host memory, if a GPU holds one of `cache.gpu_percents` of the tables.

    The counts are None if a server would read no cache at this percentage.
    """

    percent: float
    map_percent: float | None = None  # what the caches' maps take of the tables' size. None without a cache
    reads_without: int | None = None
    reads_with: int | None = None

    @property
    def has_no_room(self) -> bool:
        """Whether the caches' maps alone take more than the percentage."""
        return self.map_percent is not None and self.map_percent > self.percent

    @property
    def verdict(self) -> str:
        """A clause that says what the caches save at this percentage, or why a server would not read them."""
        start = f"with {self.percent:g}% on the GPU"
        if self.map_percent and self.has_no_room:
            needed = math.ceil(10 * self.map_percent) / 10  # rounded up, so that this percentage has room
            return (
                f"{start}, the cache is off, since its maps alone need {needed:.1f}% of the "
                "tables' size; raise that value in cache.gpu_percents, or remove it"
            )
        if self.reads_with is None:
            return f"{start}, the cache is off, since no table has sums that a GPU reads"
        return (
            f"{start}, the held-out bags take {self.reads_with:,} reads from host memory with the cache, "
            f"and {self.reads_without:,} without"
        )


class CacheReport(StoredRecord):
    """What the cache stage found, for each coder that has bag features."""

    FILE: ClassVar[str] = "cache.json"

    is_forced: bool  # whether the config switched the caches on, whatever their timings
    caches: tuple[CacheSummary, ...]
    host_reads: tuple[HostReads, ...] = ()  # for each of `cache.gpu_percents`, in ascending order

    @property
    def clustered(self) -> tuple[int, ...]:
        """The coders whose cache has any sums, and so has a file."""
        return tuple(cache.coder for cache in self.caches if cache.extra_rows)

    @property
    def cached(self) -> tuple[int, ...]:
        """The coders whose cache is on."""
        return tuple(cache.coder for cache in self.caches if cache.is_on)

    def draw(self, folder: Path) -> None:
        """Writes a plot of each cache to the subfolder PLOTS.

        A plot's file is named by its coder, since a column's name may not be a safe file name. `cache.json`
        has both.
        """
        (folder / PLOTS).mkdir()
        for cache in self.caches:
            figure = Figure(figsize=(9, 3.6))
            figure.suptitle(f"{cache.name[:40]!a} is {cache.verdict}", parse_math=False)
            curve, sizes = figure.subplots(
                1, 2, gridspec_kw={"left": 0.08, "right": 0.98, "bottom": 0.14, "wspace": 0.25}
            )
            points = [(0.0, 0.0), *((point.budget, 100 * point.rows_saved) for point in cache.curve)]
            curve.plot(*zip(*points, strict=True), marker="o")
            curve.set(xlabel="Budget: sums for each table row", ylabel="Held-out rows saved, %")
            sizes.bar(list(map(str, cache.cluster_sizes)), list(cache.cluster_sizes.values()))
            sizes.set(xlabel="Items in a cluster", ylabel="Clusters")
            figure.savefig(folder / PLOTS / f"cache-{cache.coder}.png", dpi=90)
