"""The bundle's ONNX graph: pooling written by hand, in front of the exported architecture.

`nn.EmbeddingBag` would export as a Loop, which is many times slower than a padded Gather and ReduceSum.
The two parts meet in the tensor `pooled` and in those of any sequences, where the graph can be cut to look up
the embeddings elsewhere.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ctrflow.bundle.format.manifest import GRAPH, POOLED, bag_inputs, scales_file, sequence_inputs, table_file
from ctrflow.export.trained_network import TrainedNetwork
from ctrflow.features.state import FittedFeatures


def write_graph(
    model: onnx.ModelProto, network: TrainedNetwork, features: FittedFeatures, folder: Path
) -> None:
    """Puts the pooling in front of `model`, the exported dense part, and writes the graph to `folder`.

    The tables must already be in `folder`, since the graph refers to their files.
    """
    if network.lookups:
        graph, pooling = model.graph, _pooling(network, features, folder)
        for looked_up in [value for value in graph.input if value.name != "dense"]:
            graph.value_info.append(looked_up)
            graph.input.remove(looked_up)
        graph.input.extend(pooling.input)
        graph.initializer.extend(pooling.initializer)
        nodes = [*pooling.node, *graph.node]
        del graph.node[:]
        graph.node.extend(nodes)
    (folder / GRAPH).write_bytes(model.SerializeToString())


def _pooling(network: TrainedNetwork, features: FittedFeatures, folder: Path) -> onnx.GraphProto:
    """Returns the graph from the inputs `ids`, `bag_<n>` and `length_<n>` to the dense part's inputs."""
    one_hot = len(features.sparse) - len(features.bag_features)
    inputs = [helper.make_tensor_value_info("ids", TensorProto.INT32, ["batch", one_hot])] if one_hot else []
    constants = {"pool/axis": np.array([1]), "pool/one": np.array(1, np.float32)}
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, *arguments: str, name: str = "", **attributes: int) -> str:
        name = name or f"pool/{len(nodes)}"
        nodes.append(helper.make_node(operator, arguments, [name], None, None, None, None, **attributes))
        return name

    for feature in features.bag_features:
        ids, length = bag_inputs(feature)
        inputs.append(helper.make_tensor_value_info(ids, TensorProto.INT64, ["batch", f"longest_{feature}"]))
        if features.sparse[feature].pooling == "mean":
            inputs.append(helper.make_tensor_value_info(length, TensorProto.FLOAT, ["batch", 1]))

    files = (folder / file(n) for n in range(len(network.layout)) for file in (table_file, scales_file))
    tables = {path.name: _external_table(path) for path in files if path.exists()}
    constants |= {"pool/scale": np.array([0]), "pool/lowest": np.array([1])}

    def rows_of(number: int, ids: str) -> str:
        table = tables[table_file(number)]
        rows = add("Gather", table.name, ids)
        if table.data_type != TensorProto.FLOAT:
            rows = add("Cast", rows, to=TensorProto.FLOAT)
        if scales := tables.get(scales_file(number)):
            pairs = add("Gather", scales.name, ids)
            scale, lowest = (add("Gather", pairs, name, axis=-1) for name in ("pool/scale", "pool/lowest"))
            rows = add("Add", add("Mul", rows, scale), lowest)
        return rows

    pooled, unpooled = network.lookup_pairs
    constants |= {"pool/flat": np.array([-1]), "pool/int_0": np.array(0), "pool/int_1": np.array(1)}
    for sequence, ((feature, number), detail_feature) in enumerate(
        zip(unpooled, network.details, strict=True)
    ):
        items, details, starts, lengths, steps = sequence_inputs(sequence)
        ids, codes = bag_inputs(feature)[0], bag_inputs(detail_feature)[0]
        width = add("Gather", add("Shape", ids), "pool/int_1")
        add("Identity", rows_of(number, add("Reshape", ids, "pool/flat")), name=items)
        numbers = {
            details: add("Reshape", codes, "pool/flat"),
            starts: add("Range", "pool/int_0", add("Size", ids), width),
            lengths: add("ReduceSum", add("Sign", ids), "pool/axis", keepdims=0),  # padding is the id 0
            steps: add("Range", "pool/int_0", width, "pool/int_1"),
        }
        for name, wide in numbers.items():
            add("Cast", wide, name=name, to=TensorProto.INT32)

    embeddings = []
    for feature, number in pooled:
        if feature < one_hot:
            constants[f"pool/column_{feature}"] = np.array(feature)
            embedding = rows_of(number, add("Gather", "ids", f"pool/column_{feature}", axis=1))
        else:
            ids, length = bag_inputs(feature)
            embedding = add("ReduceSum", rows_of(number, ids), "pool/axis", keepdims=0)
            if features.sparse[feature].pooling == "mean":
                embedding = add("Div", embedding, add("Max", length, "pool/one"))
        embeddings.append(embedding)
    if embeddings:
        add("Concat", *embeddings, name=POOLED, axis=1)
    used = {name for node in nodes for name in node.input}
    values = [numpy_helper.from_array(value, name) for name, value in constants.items() if name in used]
    return helper.make_graph(nodes, "pooling", inputs, [], [*tables.values(), *values])


def _external_table(path: Path) -> TensorProto:
    """Returns a tensor whose bytes are the body of a .npy file, so that NumPy and ONNX Runtime share it."""
    table = np.load(path, mmap_mode="r")
    kind = helper.np_dtype_to_tensor_dtype(table.dtype)
    tensor = TensorProto(name=path.stem, data_type=kind, dims=table.shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", path.name), ("offset", table.offset), ("length", table.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor
