"""The format of a module's state_dict, and the checks that come before any of it is copied."""

from collections.abc import Mapping

from torch import Tensor

from ctrflow.kernels.embedding.layout import Layout
from ctrflow.kernels.optim.rules import RULES

FORMAT = 1


def describe(layout: Layout) -> list[int]:
    """The `_format` entry: the format's version, and then each table's rows and dim.

    The shapes are stored because flat buffers of one size may hold different tables.
    """
    return [FORMAT, *(size for table in layout.tables for size in (table.rows, table.dim))]


def check_fits(layout: Layout, buffers: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
    """Raise ValueError unless the saved `state` can be loaded into a module with these `buffers`."""
    if "_format" not in state:
        raise ValueError(f"The state was not saved by these tables: it has {sorted(state)}, and no _format.")
    version, *shapes = state["_format"].tolist()
    if version != FORMAT:
        raise ValueError(f"These tables were saved in format {version}, not {FORMAT}. Upgrade ctrflow.")
    if shapes != describe(layout)[1:]:
        saved, wanted = (list(zip(s[::2], s[1::2], strict=True)) for s in (shapes, describe(layout)[1:]))
        raise ValueError(f"The state has tables of {saved}, but this module has {wanted}.")
    if _kind(layout, state) != _kind(layout, buffers):
        raise ValueError(
            f"The state is of tables {_kind(layout, state)}, but this module's are {_kind(layout, buffers)}. "
            "Load it into a module like the one that saved it, and copy weights() from there."
        )
    for name, tensor in buffers.items():
        if name not in state or state[name].shape != tensor.shape:
            raise ValueError(f"The state's {name} is missing or cut short.")
        if name != "_weight" and state[name].dtype != tensor.dtype:
            raise ValueError(f"The state's {name} was cast from {tensor.dtype} to {state[name].dtype}.")


def _kind(layout: Layout, state: Mapping[str, Tensor]) -> str:
    """A phrase that tells apart the states which cannot be loaded into each other."""
    if "_scales" in state:
        return "in int8"
    sizes = tuple(state[name].numel() if name in state else 0 for name in ("_moments", "_squares"))
    names = [name for name, rule in RULES.items() if rule.state_sizes(layout.rows, layout.elements) == sizes]
    optimizer = " or ".join(names) or "an unknown optimizer"
    return f"trained by {optimizer} {'with' if '_stamps' in state else 'without'} weight decay"
