"""Forward and backward in plain PyTorch. The cost follows the lookups, not the tables' size."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from ctrflow.kernels.embedding.arguments import Lookups, Store, SummedGradients, is_frozen
from ctrflow.kernels.embedding.id_errors import BAD_OFFSETS
from ctrflow.kernels.embedding.layout import Block, Layout
from ctrflow.kernels.embedding.lookup_order import LookupOrder
from ctrflow.kernels.embedding.pytorch.rows import (
    apply_gradients,
    count_step,
    is_plain,
    pieces,
    read_rows,
    update,
)
from ctrflow.kernels.optim.base import Rule

__all__ = ["apply_gradients", "backward", "forward", "weight_gradients"]


class _Bags:
    """Where each feature's lookups lie in a batch whose offsets are valid."""

    def __init__(self, layout: Layout, batch: Lookups) -> None:
        self.layout, self.offsets = layout, batch.offsets.long()
        self.samples = (len(self.offsets) - 1) // len(layout.features)
        self.bounds: list[int] = self.offsets[:: self.samples].tolist()
        self.lengths = self.offsets.diff().view(-1, self.samples)  # [features, samples]
        self.one_hot = self.bounds[-1] == self.lengths.numel() and bool(self.lengths.max() == 1)

    def lookups(self, features: range) -> slice:
        """The part of `indices` that these features hold."""
        return slice(self.bounds[features.start], self.bounds[features.stop])

    def offsets_of(self, features: range) -> Tensor:
        """These features' offsets, counted from their own first lookup."""
        offsets = self.offsets[features.start * self.samples : features.stop * self.samples + 1]
        return offsets - self.bounds[features.start]

    def columns(self, features: range, dim: int) -> slice:
        """These features' columns in the output."""
        first = self.layout.first_column[features.start]
        return slice(first, first + len(features) * dim)

    def factors(self, weights: Tensor | None) -> Tensor | None:
        """[lookups]: what each lookup's row is multiplied by, or None if that is always 1."""
        weights = None if weights is None else weights[: self.bounds[-1]]
        if not self.layout.has_mean:
            return weights
        layout = self.layout
        means = [
            layout.tables[table].pooling == "mean" and feature >= layout.unpooled
            for feature, table in enumerate(layout.features)
        ]
        divisors = torch.where(self.lengths.new_tensor(means)[:, None] == 1, self.lengths, 1)
        shares = divisors.float().reciprocal().flatten().repeat_interleave(self.lengths.flatten())
        return shares if weights is None else shares * weights


def _offsets_fault(batch: Lookups) -> int:
    """The fault code of the last bad bag, or 0 if all offsets are valid."""
    starts, stops = batch.offsets[:-1], batch.offsets[1:]
    if starts[0] == 0 and stops[-1] <= len(batch.indices) and not (stops < starts).any():
        return 0
    broken = (starts < 0) | (stops < starts) | (stops > len(batch.indices))
    broken[0] |= starts[0] != 0
    return BAD_OFFSETS << 32 | int(broken.nonzero()[-1])


def _find_rows(bags: _Bags, store: Store, batch: Lookups) -> tuple[Tensor, Tensor | None, int]:
    """Each lookup's row and factor, and the fault code. A bad id reads row 0 of its table, times zero."""
    info, sizes = store.tables[list(bags.layout.features)], bags.offsets[:: bags.samples].diff()
    ids, factors, fault = batch.indices[: bags.bounds[-1]], bags.factors(batch.weights), 0
    features = torch.repeat_interleave(sizes)
    limits, first_rows = (info[:, column].contiguous().index_select(0, features) for column in (0, 3))
    if len(ids) and (ids.min() < 0 or (limits - ids).min() <= 0):
        bad = (ids < 0) | (ids >= limits)
        place = int(bad.nonzero()[-1])
        fault = sum(bound <= place for bound in bags.bounds) << 32 | place
        ids, factors = torch.where(bad, 0, ids), torch.where(bad, 0, 1.0 if factors is None else factors)
    return first_rows.add_(ids), factors, fault


def _pool(store: Store, block: Block, rows: Tensor, offsets: Tensor, factors: Tensor | None) -> Tensor:
    """[bags, dim] float32 sums. Rows that need converting or decaying are read once each, first."""
    if is_plain(store):
        matrix, rows = block.matrix(store.weight), rows - block.first_row
    else:
        distinct, rows = rows.unique(return_inverse=True)
        matrix = read_rows(store, block, distinct)
    return _sum_bags(matrix, rows, offsets, factors)


def _sum_bags(matrix: Tensor, rows: Tensor, offsets: Tensor, factors: Tensor | None) -> Tensor:
    return embedding_bag(
        rows, matrix, offsets, mode="sum", per_sample_weights=factors, include_last_offset=True
    )


def _part(tensor: Tensor | None, index: slice | Tensor) -> Tensor | None:
    return None if tensor is None else tensor[index]


def _look_up(
    bags: _Bags, store: Store, block: Block, run: range, rows: Tensor, factors: Tensor | None, out: Tensor
) -> None:
    """Fill the output of a run of features, a few at a time so that their sums are copied from cache."""
    whole = len(run) == len(bags.layout.features) and is_plain(store) and out.dtype == torch.float32
    if whole and not bags.layout.unpooled and not bags.layout.spare and bags.one_hot and factors is None:
        # Nothing is summed, so the rows can go straight to the output.
        by_sample = rows.view(len(run), -1).T.flatten()
        torch.index_select(block.matrix(store.weight), 0, by_sample, out=out.view(-1, block.dim))
        return
    out, items = bags.layout.split_output(out, bags.samples)
    for features in (run[piece] for piece in pieces(len(run), bags.samples * block.dim)):
        at = bags.lookups(features)
        if run.start >= bags.layout.unpooled:
            pooled = _pool(store, block, rows[at], bags.offsets_of(features), _part(factors, at))
            target = out[:, bags.columns(features, block.dim)].unflatten(1, (-1, block.dim))
            target.copy_(pooled.view(len(features), -1, block.dim).transpose(0, 1))
        else:
            singles = torch.arange(at.stop - at.start + 1, device=rows.device)
            items[at, : block.dim] = _pool(store, block, rows[at], singles, _part(factors, at))


def forward(layout: Layout, store: Store, batch: Lookups, out: Tensor, order: LookupOrder | None) -> None:
    """Pool the batch into `out`, and fill `order` if backward will follow."""
    fault = _offsets_fault(batch)
    if fault or layout.unpooled:
        out.zero_()
    if not fault:
        bags = _Bags(layout, batch)
        rows, factors, fault = _find_rows(bags, store, batch)
        for block in layout.blocks:
            for run in block.runs:
                _look_up(bags, store, block, run, rows, factors, out)
        if order:
            order.entries[: len(rows)] = rows
    record_fault(store, order, fault)


def record_fault(store: Store, order: LookupOrder | None, fault: int) -> None:
    """Record a batch's fault code, which may be 0, for the module and for the batch's backward."""
    if fault:
        store.fault.clamp_(min=fault)
    if order:
        order.fault.fill_(fault)


def _sources(bags: _Bags, block: Block, grad: Tensor) -> tuple[Tensor | slice, Tensor, Tensor]:
    """The places of the block's lookups, an [n, dim] matrix of gradients, and each lookup's row in it."""
    spans, device = [bags.lookups(run) for run in block.runs], grad.device
    at = (
        spans[0]
        if len(spans) == 1
        else torch.cat([torch.arange(s.start, s.stop, device=device) for s in spans])
    )
    grad, item_grad = bags.layout.split_output(grad, bags.samples)
    items = [item_grad[bags.lookups(r), : block.dim] for r in block.runs if r.start < bags.layout.unpooled]
    item_count, pooled_runs = sum(map(len, items)), block.runs[len(items) :]
    matrices, sources = items, [torch.arange(item_count, device=device)]
    if pooled_runs:
        matrix = _joined([grad[:, bags.columns(run, block.dim)] for run in pooled_runs], 1).reshape(
            -1, block.dim
        )
        by_bag = torch.arange(item_count, item_count + len(matrix), device=device).view(bags.samples, -1).T
        lengths = _joined([bags.lengths[run.start : run.stop] for run in pooled_runs], 0).flatten()
        matrices = [*items, matrix]
        sources.append(by_bag.flatten() if bags.one_hot else by_bag.flatten().repeat_interleave(lengths))
    return at, _joined(matrices, 0).float().contiguous(), torch.cat(sources)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    """`torch.cat`, but without a copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _row_sums(
    layout: Layout, batch: Lookups, order: LookupOrder, grad: Tensor
) -> Iterator[tuple[Block, Tensor, Tensor]]:
    """Yield a block, some of its distinct rows [n], and their summed gradients [n, dim].

    Backward is forward over the transposed batch: each distinct row pools the gradients of its bags.
    """
    bags = _Bags(layout, batch)
    all_factors = bags.factors(batch.weights)
    key_type = torch.int32 if layout.rows < 2**31 else torch.int64  # halves a radix sort's passes
    for block in layout.blocks:
        at, matrix, sources = _sources(bags, block, grad)
        rows, by_row = order.entries[at].to(key_type).sort(stable=True)
        rows, repeats = rows.unique_consecutive(return_counts=True)
        rows, sources = rows.long(), sources.index_select(0, by_row)
        factors = _part(_part(all_factors, at), by_row)
        bounds = pad(repeats.cumsum(0), (1, 0))
        for piece in pieces(len(rows), block.dim):
            offsets = bounds[piece.start : piece.stop + 1]
            runs = slice(int(offsets[0]), int(offsets[-1]))
            sums = _sum_bags(matrix, sources[runs], offsets - runs.start, _part(factors, runs))
            yield block, rows[piece], sums


def backward(
    layout: Layout, store: Store, batch: Lookups, order: LookupOrder, grad: Tensor, rule: Rule | None
) -> SummedGradients | None:
    """Sum the output's `grad` by table row, and step those rows by `rule`.

    Without a rule, no row changes and the sums are returned. A batch with a bad id or offset changes nothing.
    """
    if order.fault or (rule and is_frozen(store)):
        return None
    if rule:
        settings = count_step(store, rule)
        for block, rows, sums in _row_sums(layout, batch, order, grad):
            update(store, settings, rule, block, rows, sums)
        return None
    if not (found := list(_row_sums(layout, batch, order, grad))):
        return None
    rows, first_rows = torch.cat([rows for _, rows, _ in found]), store.tables[:, 3].contiguous()
    tables = torch.searchsorted(first_rows, rows, right=True) - 1
    values = torch.cat([pad(sums, (0, layout.max_dim - block.dim)) for block, _, sums in found])
    return SummedGradients(tables << 32 | rows - first_rows[tables], values, values.square().sum(1))


def weight_gradients(
    layout: Layout, store: Store, batch: Lookups, order: LookupOrder, grad: Tensor, out: Tensor
) -> None:
    """Write each per-sample weight's gradient to `out` [ids]. Call this before the rows are stepped."""
    if order.fault:
        return
    bags = _Bags(layout, batch)
    for block in layout.blocks:
        at, matrix, sources = _sources(bags, block, grad)
        rows, dots = order.entries[at], out.new_empty(len(sources))
        for piece in pieces(len(rows), block.dim):
            dots[piece] = read_rows(store, block, rows[piece]).mul_(matrix[sources[piece]]).sum(1)
        out[at] = dots
    if (shares := bags.factors(None)) is not None:
        out[: len(shares)] *= shares
