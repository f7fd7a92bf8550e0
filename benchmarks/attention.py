"""Time the jagged attention kernels against padded PyTorch under torch.compile. It needs a GPU.

python benchmarks/attention.py [--batch 4096] [--dim 32] [--json FILE]

Each figure is a forward and a backward pass in bfloat16, in a CUDA graph. The peer gets its items already
padded, and is the fastest of several ways to write it. The floor is the time to read every item twice and to
write its gradient, at the speed of a large copy.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from timing import bytes_per_microsecond, microseconds
from torch import Tensor
from torch.nn.functional import pad, prelu, scaled_dot_product_attention

from ctrflow.kernels.attention.din import LocalActivation
from ctrflow.kernels.attention.multi_head import MultiHeadAttention

LONGEST = (50, 200, 1000)
HEADS, TRAITS, CODES, HIDDEN = 4, 8, 258, 36  # as in the models' defaults, with one label
COPIES = 4  # of the inputs, which are used in turn so that they do not stay in the cache
LENGTHS = {
    "uniform": lambda rows, longest: torch.randint(longest + 1, (rows,)),
    "heavy tail": lambda rows, longest: (longest / 8 * torch.randn(rows).exp()).clamp(max=longest),
}


class Way(NamedTuple):
    """One way to compute an attention, with its arguments."""

    function: Callable[..., Tensor]
    arguments: tuple[Tensor, ...]

    def step(self) -> None:
        out = self.function(*self.arguments)
        torch.autograd.grad(out, [tensor for tensor in self.arguments if tensor.requires_grad], out.detach())


def _traits(codes: Tensor, code_traits: Tensor, place_traits: Tensor) -> Tensor:
    return code_traits[codes] + place_traits.flip(0)


def by_products(queries: Tensor, items: Tensor, mask: Tensor, *details: Tensor) -> Tensor:
    own, of_traits, traits = *queries.split([items.shape[2], TRAITS], 2), _traits(*details)
    scores = own @ items.mT + of_traits @ traits.mT
    weights = pad(scores.masked_fill(~mask[:, None], -torch.inf), (0, 1)).softmax(2)[..., :-1]
    return torch.cat([weights @ items, weights @ traits], 2)


def by_sums(queries: Tensor, items: Tensor, mask: Tensor, *details: Tensor) -> Tensor:
    """The compiler can fuse sums of products, and cannot fuse matrix products."""
    keys = torch.cat([items, _traits(*details)], 2)[:, None]
    scores = (queries[:, :, None] * keys).sum(3, dtype=torch.float32).masked_fill(~mask[:, None], -torch.inf)
    weights = pad(scores, (0, 1)).softmax(2)[..., :-1, None]
    return (weights * keys).sum(2).to(items.dtype)


def by_fused_attention(queries: Tensor, items: Tensor, mask: Tensor, *details: Tensor) -> Tensor:
    """The heads are the queries of one head, and the null item is a row of zeros."""
    keys = pad(torch.cat([items, _traits(*details)], 2), (0, 0, 0, 1))[:, None]
    mask = pad(mask, (0, 1), value=True)[:, None, None]
    return scaled_dot_product_attention(queries[:, None], keys, keys, mask, scale=1.0)[:, 0]


def _weighted(
    hidden: Tensor, items: Tensor, mask: Tensor, slopes: Tensor, output: Tensor, bias: Tensor
) -> Tensor:
    activated = prelu(hidden.flatten(0, 1).float(), slopes).view_as(hidden)
    weights = ((activated * output).sum(2) + bias) * mask
    return (weights[:, :, None] * items).sum(1).to(items.dtype)


def by_one_layer(candidates: Tensor, shifts: Tensor, items: Tensor, mask: Tensor, *unit: Tensor) -> Tensor:
    weight = torch.cat(unit[:2]).to(items.dtype)
    hidden = torch.cat([items, items * candidates[:, None]], 2) @ weight + shifts[:, None]
    return _weighted(hidden, items, mask, *unit[2:])


def by_row_weights(candidates: Tensor, shifts: Tensor, items: Tensor, mask: Tensor, *unit: Tensor) -> Tensor:
    """It folds the candidate into the weights, as the kernel does, and pads them for the tensor cores."""
    weights = pad((unit[0] + candidates[:, :, None] * unit[1]).to(items.dtype), (0, -HIDDEN % 8))
    return _weighted((items @ weights)[..., :HIDDEN] + shifts[:, None], items, mask, *unit[2:])


PEERS = {"multi-head": (by_products, by_sums, by_fused_attention), "DIN": (by_one_layer, by_row_weights)}


def ways(kind: str, lengths: Tensor, longest: int, dim: int, compiled: dict[str, Callable]) -> dict[str, Way]:
    """Ours and the `compiled` peers, on the same new random inputs."""

    def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return (torch.randn(shape, device="cuda") / 3).to(dtype).requires_grad_()

    rows, starts = len(lengths), lengths.cumsum(0, dtype=torch.int32) - lengths
    mask = torch.arange(longest, device="cuda") >= longest - lengths[:, None]
    padded = random(rows, longest, dim)
    items = padded.detach()[mask].requires_grad_()
    if kind == "DIN":
        first = random(rows, dim), random(rows, HIDDEN)
        unit = [
            random(*shape, dtype=torch.float32) for shape in [(dim, HIDDEN)] * 2 + [(HIDDEN,)] * 2 + [(1,)]
        ]
        ours, theirs = (
            Way(LocalActivation.apply, (*first, items, starts, lengths, *unit)),
            (*first, padded, mask, *unit),
        )
    else:
        queries, codes = random(rows, HEADS, dim + TRAITS), torch.randint_like(mask, CODES, dtype=torch.int32)
        tables = [random(count, TRAITS).detach() for count in (CODES, longest)]
        ours = Way(MultiHeadAttention.apply, (queries, items, codes[mask], starts, lengths, *tables))
        theirs = queries, padded, mask, codes, *tables
    return {"ours": ours} | {name: Way(function, theirs) for name, function in compiled.items()}


def megabytes(way: Way) -> float:
    """The memory of a step's arguments, and the most that the step takes beyond them."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    way.step()
    return (torch.cuda.max_memory_allocated() - before + sum(tensor.nbytes for tensor in way.arguments)) / 1e6


def measure(
    kind: str, longest: int, options: argparse.Namespace, speed: float
) -> Iterator[dict[str, object]]:
    torch.compiler.reset()
    compiled = {function.__name__: torch.compile(function, dynamic=False) for function in PEERS[kind]}
    for spread, draw in LENGTHS.items():
        lengths = draw(options.batch, longest).to("cuda", torch.int32)
        copies = [ways(kind, lengths, longest, options.dim, compiled) for _ in range(COPIES)]
        outs = [way.function(*way.arguments).detach().float() for way in copies[0].values()]
        assert all((out - outs[0]).norm() < 0.03 * outs[0].norm() for out in outs), "the results differ"
        times = {name: microseconds([copy[name].step for copy in copies]) for name in copies[0]}
        peer = min(compiled, key=times.__getitem__)
        yield {
            "attention": kind,
            "longest": longest,
            "lengths": spread,
            "mean": round(float(lengths.float().mean())),
            "ours_us": round(times["ours"], 1),
            "peer_us": round(times[peer], 1),
            "speedup": round(times[peer] / times["ours"], 2),
            "floor_us": round(3 * int(lengths.sum()) * options.dim * 2 / speed, 1),
            "ours_mb": round(megabytes(copies[0]["ours"])),
            "peer_mb": round(min(megabytes(copies[0][name]) for name in compiled)),
            "peer": peer,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--dim", type=int, default=32)
    parser.add_argument("--json", type=Path, help="also write every figure here")
    options = parser.parse_args()
    torch.manual_seed(0)
    speed, cases = bytes_per_microsecond(), []
    for kind, longest in product(PEERS, LONGEST):
        for case in measure(kind, longest, options, speed):
            print(json.dumps(case), flush=True)
            cases.append(case)
    means = {
        kind: round(
            statistics.geometric_mean(case["speedup"] for case in cases if case["attention"] == kind), 2
        )
        for kind in PEERS
    }
    print("Geometric means of the speedups:", means)
    if options.json:
        machine = {
            "device": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "triton": triton.__version__,
        }
        record = {**machine, "batch": options.batch, "dim": options.dim, "means": means, "cases": cases}
        options.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
