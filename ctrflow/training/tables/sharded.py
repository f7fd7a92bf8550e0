"""Tables that are sharded across processes.

Each process pools its own tables for the rows of all processes, and receives the other tables' embeddings for
its own rows. Every exchange overlaps with other work:

| Exchange | Runs during |
|---|---|
| The next batches' ids | The current batches' steps |
| Pooled embeddings | The replicated tables' lookups, and the layers before the first use of an embedding |
| The embeddings' gradients | The backward pass of those layers and tables, and the weights' gradients |
| The sum of the dense gradients | The tables' update |

The items of sequences are the exception: `item_exchange` sends them while the step waits.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ctrflow.kernels import Table, streams
from ctrflow.kernels.distributed.concat import Concat
from ctrflow.kernels.embedding.trainer_embedding import TrainerEmbedding
from ctrflow.training.distributed.process_group import ProcessGroup, Wait
from ctrflow.training.loading.batches import Batch
from ctrflow.training.planner.hardware import DTYPES
from ctrflow.training.planner.plan import Plan
from ctrflow.training.tables.device import Tables, TableState, state_views
from ctrflow.training.tables.item_exchange import ItemExchange, ItemRoute
from ctrflow.training.tables.routing import Router

ROUTED_IDS, ROUTED_STEPS = 1 << 25, 16  # the most ids and batches that a process routes at once


@dataclass
class _Step:
    """What a step's forward pass leaves for its backward pass, and the gradients that the latter finds."""

    own: tuple[Tensor, Tensor]  # the pooled and the unpooled embeddings of this process's own tables
    local: tuple[Tensor, Tensor]  # those of the replicated tables
    items: Tensor  # the unpooled embeddings that the model got
    route: ItemRoute | None
    own_grad: Tensor | None = None  # of the pooled ones. It has arrived once `wait` returns
    local_grad: Tensor | None = None
    wait: Wait = lambda: None


class ShardedTables(Tables):
    """This process's part of the sharded tables: the rows that only it holds, and the replicated tables.

    `table_of` has each lookup's table, and `options` are keywords of `TrainerEmbedding`.
    """

    def __init__(
        self, plan: Plan, table_of: Sequence[int], group: ProcessGroup, options: Mapping[str, Any]
    ) -> None:
        self._group, self._device, self._dtype = group, options["device"], options["output_dtype"]
        self._wire = DTYPES[plan.wire]
        self._deferred = options["deferred"]
        self._ids_per_row = sum(table.ids_per_row for table in plan.tables)
        self._router = Router([plan.tables[table] for table in table_of], group, self._device)
        *readers, local = self._router.readers
        sequences = options["sequences"]
        unpooled = [plan.tables[table] for table in table_of[:sequences]]
        self._items = ItemExchange(unpooled, group, self._device) if unpooled else None
        self._item_dim = max((table.dim for table in unpooled), default=0)
        dims = [0] * sequences + [plan.tables[table].dim for table in table_of[sequences:]]
        *pooled_there, pooled_here = ([n for n in some if n >= sequences] for some in self._router.readers)
        self._width = sum(dims) + options["spare_columns"]
        is_gpu = self._device.type == "cuda"
        self._from_all = Concat(dims, pooled_there, self._device, is_gpu)  # places the embeddings that arrive
        self._from_here = Concat(dims, [pooled_here], self._device, is_gpu)  # places the replicated tables'
        state: TableState = {}

        def module(lookups: list[int], is_copy: bool, **changes: Any) -> TrainerEmbedding | None:
            """The module for this process's rows of the tables that `lookups` read, if there are any."""
            tables = {n: plan.tables[n] for n in sorted({table_of[lookup] for lookup in lookups})}
            if not tables:
                return None
            rows = {n: table.rows_of(group.rank, group.count) for n, table in tables.items()}
            shapes = [
                Table(max(len(rows[n]), 1), table.dim, "sum" if table.place == "split" else table.pooling)
                for n, table in tables.items()
            ]
            features = [list(tables).index(table_of[lookup]) for lookup in lookups]
            changes |= {"spare_columns": 0, "sequences": sum(lookup < sequences for lookup in lookups)}
            made = TrainerEmbedding(shapes, features=features, **{**options, **changes})
            state.update(state_views(made, rows, is_copy))
            return made

        self._own = module(readers[group.rank], False, output_dtype=self._wire)
        self._replicas = module(local, not group.leads, deferred=True)
        self._anchor = torch.zeros(1, device=self._device, requires_grad=True)  # makes autograd call backward
        self._step: _Step | None = None
        super().__init__([module for module in (self._own, self._replicas) if module], state)

    def feed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Route the batches' ids, several batches at a time, while the batches before them train."""
        ready: list[Batch] = []
        for first in batches:
            steps = min(int(ROUTED_IDS / (len(first.numbers) * (self._ids_per_row + 1))), ROUTED_STEPS)
            coming = list(chain([first], islice(batches, max(steps - 1, 0))))
            finish = self._router.start(self._items.route(coming) if self._items else coming)
            yield from ready
            ready = finish()
        yield from ready

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Start to exchange the embeddings. The pooled result waits for them when the model first uses it."""
        group, samples = self._group, len(batch.numbers)
        route = ItemRoute.of(batch) if self._items else None
        counts = (
            (len(route.sent_slot_indices), self._items.slots_of_set(route))
            if self._items and route
            else (0, 0)
        )
        own = self._look_up(self._own, batch.received_indices, batch.received_offsets, counts[0], self._wire)
        sizes = [samples * width for width in self._from_all.widths]
        own_sizes = [sizes[group.rank]] * group.count
        received, wait = self._start_exchange(own[0].detach().flatten(), own_sizes, sizes)
        local = self._look_up(self._replicas, batch.indices, batch.offsets, counts[1], self._dtype)
        items = local[1].detach()
        if self._items and route:
            items = self._items.forward(route, own[1].detach(), items).requires_grad_()
        self._step = step = _Step(own, local, items, route)

        def forward(pooled: Tensor) -> None:
            self._from_here.forward(local[0].detach().flatten(), pooled, None)
            wait()
            self._from_all.forward(received, pooled, batch.shares)

        def backward(grad: Tensor) -> None:
            sent, step.local_grad = torch.empty_like(received), torch.empty_like(local[0])
            self._from_all.backward(grad, sent, batch.shares)
            step.own_grad, step.wait = self._start_exchange(sent, sizes, own_sizes)
            self._from_here.backward(grad, step.local_grad.flatten(), None)

        pooled = torch.empty(samples, self._width, dtype=self._dtype, device=self._device)
        return _LazyTensor.of(pooled, lambda: _Exchange.apply(pooled, self._anchor, forward, backward)), items

    def _look_up(
        self,
        module: TrainerEmbedding | None,
        indices: Tensor | None,
        offsets: Tensor | None,
        items: int,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """`TrainerEmbedding.look_up`, with zeros for the items of a process that has no such table."""
        pooled = unpooled = torch.empty(0, dtype=dtype, device=self._device)
        if module and indices is not None and offsets is not None:
            pooled, unpooled = module.look_up(indices, offsets, items)
        return pooled, unpooled if len(unpooled) else pooled.new_zeros(items, self._item_dim)

    def _start_exchange(self, sent: Tensor, sent_sizes: list[int], sizes: list[int]) -> tuple[Tensor, Wait]:
        if not any(self._from_all.widths):
            return sent, lambda: None
        return self._group.start_exchange(sent, sent_sizes, sizes)

    def after_backward(self) -> None:
        """Pass the embeddings' gradients, which backward has started to exchange, to both modules.

        The replicas sum their gradients, so that all take the same step.
        """
        step, self._step = self._step, None
        if not step or (step.own_grad is None and step.items.grad is None):
            return
        own_item_grad = local_item_grad = None
        if self._items and step.route and step.items.grad is not None:
            own_item_grad, local_item_grad = self._items.backward(step.route, step.items.grad, self._wire)
        if self._replicas:
            _backward(step.local, (step.local_grad, local_item_grad))
            streams.join("tables", self._device)
            dense = self._replicas.take_dense_gradients()
            wait_for_sum = self._group.start_sum(dense)
        step.wait()
        if self._own:
            _backward(step.own, (step.own_grad, own_item_grad))
        if self._replicas:
            wait_for_sum()
            self._replicas.add_dense_gradients(dense)
            if not self._deferred:
                self._replicas.step()

    def grad_norm(self) -> Tensor:
        zero = torch.zeros((), device=self._device)
        squares = self._group.sum(self._own.grad_norm().square() if self._own else zero)
        return (squares + self._replicas.grad_norm().square() if self._replicas else squares).sqrt()


def _backward(outputs: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    """Run one backward pass through a module, from those of its outputs that have a gradient."""
    pairs = [
        (output, torch.zeros_like(output) if grad is None else grad.view_as(output))
        for output, grad in zip(outputs, grads, strict=True)
        if output.requires_grad
    ]
    torch.autograd.backward([output for output, _ in pairs], [grad for _, grad in pairs])


class _LazyTensor(Tensor):
    """A tensor that is filled when any torch function first touches it, and is a plain tensor from then on.

    So a model need not know of the exchange, and its first layers still run while the embeddings travel.
    """

    @classmethod
    def of(cls, tensor: Tensor, fill: Callable[[], object]) -> Tensor:
        """Make `tensor` lazy in place. `fill` is called once, before its first use."""
        vars(tensor)["fill"] = fill
        tensor.__class__ = cls
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in tree_leaves((args, kwargs)):
            if type(value) is cls:
                value.__class__ = Tensor  # type: ignore[assignment]
                vars(value).pop("fill")()
        return func(*args, **(kwargs or {}))


class _Exchange(torch.autograd.Function):
    """The autograd node that fills `pooled` by calling `forward`, and gives its gradient to `backward`.

    Autograd runs the latest nodes first. So the gradients start to travel before the backward pass of the
    layers that ran during the exchange.
    """

    @staticmethod
    def forward(ctx: Any, pooled: Tensor, anchor: Tensor, forward: Any, backward: Any) -> Tensor:
        ctx.mark_dirty(pooled)
        ctx.send_back = backward
        forward(pooled)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.send_back(grad)
        return (None,) * 4
