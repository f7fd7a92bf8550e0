import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ctrflow.data.storage.histogram import Histogram

batches = st.lists(st.lists(st.floats(-1e38, 1e38) | st.sampled_from([0.0, -0.0, 1.0, np.nan])), max_size=4)


@given(batches, st.sampled_from([4, 16, 1000]))
def test_cells_count_their_values_however_those_came(batches, limit):
    values = np.array([value for batch in batches for value in batch])
    whole, merged = Histogram(limit).add(values), Histogram(limit)
    for batch in reversed(batches):
        part = Histogram(limit).add(np.array(batch))
        if len(batch) % 2:
            part.shrink()
            merged.shrink()
        merged.merge(part)
    whole.shrink()
    known = np.sort(values[~np.isnan(values)])
    np.testing.assert_array_equal(merged.starts, whole.starts)
    np.testing.assert_array_equal(merged.counts, whole.counts)
    np.testing.assert_array_equal(whole.before, np.searchsorted(known, whole.starts))
    assert (whole.counts.sum(), whole.is_exact) == (len(known), len(set(known)) <= limit)
    assert len(whole.starts) <= limit
