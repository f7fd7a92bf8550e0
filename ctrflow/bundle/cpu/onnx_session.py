"""Running a bundle's ONNX graph: whole, as other programs do, or only the part after pooling, as we do."""

from pathlib import Path

import numpy as np
import onnx

from ctrflow.bundle.format.manifest import GRAPH, POOLED, bag_inputs, sequence_inputs
from ctrflow.environment import disable_telemetry
from ctrflow.features.encoder.inputs import Inputs
from ctrflow.features.operators.coder import PADDING
from ctrflow.features.state import FittedFeatures

disable_telemetry()
import onnxruntime  # noqa: E402


def whole_graph(folder: Path, threads: int) -> onnxruntime.InferenceSession:
    """Returns a session for the whole graph, pooling included. `whole_graph_inputs` builds its inputs."""
    return _session(folder / GRAPH, threads)


def dense_part(folder: Path, threads: int, sequences: int = 0) -> onnxruntime.InferenceSession:
    """Returns a session for the graph without its pooling.

    The inputs are `dense` [rows, dense width] and `pooled` [rows, all lookups' dims], both float32. An input
    whose width would be 0 does not exist. Each of the model's unpooled `sequences` adds its
    `sequence_inputs`.
    """
    model = onnx.load(folder / GRAPH, load_external_data=False)
    graph = model.graph
    names = {POOLED, *(name for number in range(sequences) for name in sequence_inputs(number))}
    if looked_up := [value for value in graph.value_info if value.name in names]:
        # The pooling comes first, and its tables are the only external data.
        del graph.node[: 1 + max(n for n, node in enumerate(graph.node) if names & set(node.output))]
        used = {name for node in graph.node for name in node.input} | {"dense"}
        for values in (graph.input, graph.initializer):
            for place in reversed(range(len(values))):
                is_pooling = values is graph.input or values[place].name.startswith(("pool/", "table-"))
                if is_pooling and values[place].name not in used:
                    del values[place]
        graph.input.extend(looked_up)
        for value in looked_up:
            graph.value_info.remove(value)
    return _session(model.SerializeToString(), threads)


def whole_graph_inputs(features: FittedFeatures, inputs: Inputs) -> dict[str, np.ndarray]:
    """Returns encoded rows as the whole graph's inputs. Each feature's bags are padded to one length."""
    feed = {name: values for name, values in (("dense", inputs.dense), ("ids", inputs.ids)) if values.size}
    for feature, bags in zip(features.bag_features, inputs.bags, strict=True):
        ids, length = bag_inputs(feature)
        if features.sparse[feature].pooling == "mean":
            feed[length] = bags.lengths.astype(np.float32)[:, None]
        used = np.arange(max(bags.lengths.max(), 1)) < bags.lengths[:, None]
        feed[ids] = np.full(used.shape, PADDING, np.int64)
        feed[ids][used] = bags.indices
    return feed


def _session(model: Path | bytes, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, threads
    # Its threads would otherwise spin after each call, on the cores that encode the next rows.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
