"""Rows to send, and clients that keep sending them."""

import http.client
import json
import threading
from contextlib import contextmanager

import numpy as np
from hypothesis import strategies as st

from tests.processes import call
from tests.synthetic import click_log

LOG = click_log(20, seed=3)
ROWS = LOG.to_pylist()
# Any small JSON value. The keys of its objects are the log's columns.
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(LOG.column_names), inner),
    max_leaves=6,
)


def arrays(log=LOG):
    """The log's columns as the server's metadata asks for them, with NaN and empty text for nulls."""
    texts = {
        name: np.array(["" if value is None else str(value) for value in log[name].to_pylist()], object)
        for name in ("user", "city", "tags")
    }
    return {"price": log["price"].to_numpy(), **texts}


def infer(library, client, tensors, model="ads", binary=None, **options):
    """Send arrays by name as one request. `library` is tritonclient's http or grpc module."""
    from tritonclient.utils import np_to_triton_dtype

    inputs = []
    for name, values in tensors.items():
        inputs.append(library.InferInput(name, values.shape, np_to_triton_dtype(values.dtype)))
        inputs[-1].set_data_from_numpy(values, **({} if binary is None else {"binary_data": binary}))
    return client.infer(model, inputs, **options)


def score(server, rows=ROWS, **headers):
    """Post rows to /invocations, and return the version that answered and its scores."""
    status, answer, got = call(f"{server.url}/invocations", {"dataframe_records": rows}, headers)
    assert status == 200, answer
    return got["X-Model-Version"], answer["predictions"]


@contextmanager
def under_load(server, clients=3, rows=ROWS, pause=0.002):
    """Yields a list that grows by (status, version, body) for each response, or by the connection's error."""
    seen, stop, body = [], threading.Event(), json.dumps({"dataframe_records": rows})

    def send():
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
        while not stop.wait(pause):
            try:
                connection.request("POST", "/invocations", body)
                response = connection.getresponse()
                seen.append((response.status, response.headers["X-Model-Version"], json.load(response)))
            except (OSError, http.client.HTTPException) as error:
                seen.append(error)
                connection.close()
        connection.close()

    threads = [threading.Thread(target=send) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield seen
    finally:
        stop.set()
        for thread in threads:
            thread.join()
