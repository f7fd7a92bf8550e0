"""Scoring bags on one CPU core, with and without partial sums, in nanoseconds for each id.

    python benchmarks/cache_cpu.py BAGS [--dim 128] [--gigabytes 4] [--budget 1] [--json FILE]

BAGS has one bag of whole numbers a line. Every timed call gets fresh bags. The ways come in random order.
"""

import argparse
import json
import logging
import re
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from cache_bags import Replicated, as_batch, replicate
from onnx import TensorProto, helper

from ctrflow.bundle.cpu.cache_timing import seconds
from ctrflow.bundle.scoring import Bundle
from ctrflow.features.encoder.inputs import Bags

ROUNDS, ROWS = 100, 512
Way = Callable[[Bags, Bags], Callable[[], object]]  # from raw values and ids to the work that is timed


def gather_and_sum(table: np.ndarray) -> Callable[[Bags], object]:
    """ONNX Runtime's Gather and ReduceSum, a bag at a time, which spares it all padding."""
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("ReduceSum", ["rows"], ["sum"], axes=[0]),
    ]
    kinds = {"table": TensorProto.FLOAT, "ids": TensorProto.INT32, "sum": TensorProto.FLOAT}
    *inputs, output = (helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items())
    graph, options = helper.make_graph(nodes, "pool", inputs, [output]), onnxruntime.SessionOptions()
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=8)
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda bags: [
        session.run(None, {"table": table, "ids": ids}) for ids in np.split(bags.indices, bags.offsets[1:-1])
    ]


def ways(model: Replicated, rows: int) -> dict[str, Way]:
    plain, cached = (Bundle(model.folder, cache=mode, threads=1, is_verified=True) for mode in ("off", "on"))
    pooling, rewritten = cached.backend.pooling, cached.encoder.rewritten
    table, out = pooling.lookups[0].table.rows, np.empty((rows, pooling.width), np.float32)
    with warnings.catch_warnings(action="ignore"):  # that it is read-only
        weight, by_graph = torch.from_numpy(table), gather_and_sum(table)

    def by_torch(_: Bags, ids: Bags) -> Callable[[], object]:
        arguments = torch.from_numpy(ids.indices), weight, torch.from_numpy(ids.offsets[:-1].astype(np.int32))
        return partial(torch.nn.functional.embedding_bag, *arguments, mode="mean")

    def in_order(_: Bags, ids: Bags) -> Callable[[], object]:
        start = int(ids.indices.max()) % max(len(table) - len(ids.indices), 1)
        return pool(
            False,
            _,
            Bags((start + np.arange(len(ids.indices), dtype="i4")) % (len(table) - 1) + 1, ids.offsets),
        )

    def pool(is_cached: bool, _: Bags, ids: Bags) -> Callable[[], object]:
        batch = as_batch(ids)
        return lambda: (is_cached and rewritten([ids]), pooling.prepare(batch).fill(out, 0))

    def score(bundle: Bundle, _: Bags, ids: Bags) -> Callable[[], object]:
        batch = as_batch(ids)
        return lambda: (bundle.encoder.rewritten([ids]), bundle.score_batch(batch))

    def encode(bundle: Bundle, is_scored: bool, raw: Bags, _: Bags) -> Callable[[], object]:
        texts = ["|".join(map(str, bag.tolist())) for bag in np.split(raw.indices, raw.offsets[1:-1])]
        if is_scored:
            return partial(bundle.score_rows, {"bag": texts})
        values = bundle.requests.read(bundle.requests.select({"bag": texts}))
        return partial(bundle.encoder.encode_request, values)

    raw = model.draw(rows, np.random.default_rng(1))
    np.testing.assert_allclose(encode(cached, True, *raw)(), score(plain, *raw)()[1], atol=1e-5)
    return {
        "floor: rows in order": in_order,
        "pooling, torch": by_torch,
        "pooling, ONNX Runtime": lambda _, ids: partial(by_graph, ids),
        "pooling": partial(pool, False),
        "pooling, cached": partial(pool, True),
        "rewriting alone": lambda _, ids: partial(rewritten, [ids]),
        "encoding": partial(encode, plain, False),
        "encoding, cached": partial(encode, cached, False),
        "scoring ids": partial(score, plain),
        "scoring ids, cached": partial(score, cached),
        "scoring raw values": partial(encode, plain, True),
        "scoring raw values, cached": partial(encode, cached, True),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bags", type=Path)
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--gigabytes", type=float, default=4, help="0 for a single copy")
    parser.add_argument("--budget", type=float, default=1)
    parser.add_argument("--json", type=Path, help="add a line to this file")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ctrflow.bundle").setLevel(logging.INFO)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        model = replicate(options.bags, Path(scratch), options.dim, options.gigabytes, options.budget)
        timed, rng = ways(model, ROWS), np.random.default_rng(0)
        rounds = {name: [] for name in timed}
        for _ in range(ROUNDS):
            for name in rng.permutation([*timed]):  # of two like ways, the second finds the code warm
                raw, ids = model.draw(ROWS, rng)
                rounds[name].append(seconds(timed[name](raw, ids)) * 1e9 / len(ids.indices))
        verdict = bool(Bundle(model.folder, cache="measure", threads=1, is_verified=True).backend.caches)
    found = {name: round(float(np.median(some)), 2) for name, some in rounds.items()}
    fastest = min(found[name] for name in ("pooling", "pooling, torch", "pooling, ONNX Runtime"))
    for name, value in found.items():
        other = fastest if name == "pooling, cached" else found[name.removesuffix(", cached")]
        print(f"{name:28}{value:7.1f} ns" + (f"  {other / value:.2f}x" if name.endswith("cached") else ""))
    if options.json:
        settings = {name: getattr(options, name) for name in ("dim", "gigabytes", "budget")}
        settings["cpu"] = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
        with options.json.open("a") as file:
            print(json.dumps({"bags": options.bags.name, **settings, "is_on": verdict, **found}), file=file)


if __name__ == "__main__":
    main()
