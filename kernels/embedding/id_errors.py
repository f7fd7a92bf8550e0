"""Fault codes: a bad id or offset as one int64, which a kernel reports with one atomic before it carries on.

A code is `kind << 32 | place`, and 0 means no fault. The kind is `feature + 1` for a bad id, BAD_OFFSETS for
a bad bag, and BAD_KEY for a bad key given to `add_gradients`. The highest code is kept, so bad offsets are
reported before the bad ids that they may cause.
"""

from ctrflow.kernels.embedding.layout import MAX_FEATURES, Layout

BAD_OFFSETS = MAX_FEATURES + 1
BAD_KEY = MAX_FEATURES + 2


def explain(code: int, layout: Layout) -> Exception:
    """The exception for a fault code."""
    kind, place = divmod(code, 2**32)
    if kind == BAD_KEY:
        return IndexError(f"add_gradients was given a key, in slot {place}, that is no row of these tables.")
    if kind == BAD_OFFSETS:
        return ValueError(
            f"A batch had a bad bag at offsets[{place}:{place + 2}]. "
            "Offsets must start at 0, never fall, and never pass the number of indices."
        )
    table = layout.features[kind - 1]
    return IndexError(
        f"A batch had a bad id at indices[{place}]. It belongs to feature {kind - 1}, "
        f"whose table {table} has rows 0 to {layout.tables[table].rows - 1}."
    )
