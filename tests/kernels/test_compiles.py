"""The interpreter accepts code that the compiler does not, and compiling needs no GPU."""

import json
import os
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ctrflow.kernels
from ctrflow.kernels import Table, TableBatchedEmbedding
from ctrflow.kernels.embedding.trainer_embedding import TrainerEmbedding

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


def compile_instead_of_launching(target):
    """Returns the kernels compiled so far, by hash."""
    import triton
    from triton.backends.compiler import GPUTarget

    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
    )
    triton.runtime.driver.set_active(card)
    torch.version.hip = "any" if target.startswith("gfx") else None
    compiled, run = {}, triton.JITFunction.run

    def only_compile(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

        def launch_again(*given):
            """A `BoundKernel` skips Triton's choice of a version, which must be the one that it kept."""
            again = [getattr(one, "tensors", one) for one in given[9:][: len(arguments)]]
            assert len(given[9:]) == len(function.arg_names)
            assert run(function, *again, warmup=True, **options) is kernel, (
                f"{kernel.name} needs another version"
            )

        return SimpleNamespace(run=launch_again, function=None, packed_metadata=None)

    triton.JITFunction.run = only_compile
    return compiled


@cache  # so that later batches meet the kernels that the first one left
def module(table, *arguments, **options):
    return TableBatchedEmbedding([table], *arguments, backend="triton", **options)


@cache
def with_sequences():
    return TrainerEmbedding([Table(9, 2), Table(9, 2)], sequences=1, backend="triton")


def use_everything(samples, length):
    """Between them, these modules take every optional branch of every kernel."""
    indices = torch.zeros(samples * length + 1, dtype=torch.int32)[samples % 2 :]
    offsets = torch.arange(samples + 1, dtype=torch.int32) * length
    weights = torch.ones(len(indices), requires_grad=True)

    module(Table(5000, 128))(indices, offsets).sum().backward()
    module(Table(9, 3, "none"), "adagrad", dtype=torch.bfloat16)(indices, offsets).sum().backward()
    tbe = module(Table(9, 600, "mean"), "adam", weight_decay=0.1, dtype=torch.float16, deferred=True)
    tbe(indices, offsets, weights).sum().backward()
    tbe.step()
    tbe.quantize()(indices.long(), offsets.long())
    sum(
        part.sum() for part in with_sequences().look_up(indices, torch.arange(2 * samples + 1), samples)
    ).backward()
    use_dense_layers(samples)
    use_attention(indices.clone(), offsets)
    use_tiers(indices.clone(), offsets)
    use_placements(indices, offsets, samples)


def use_placements(indices, offsets, samples):
    from ctrflow.kernels.distributed.concat import Concat
    from ctrflow.kernels.distributed.permute_ids import copy_runs
    from ctrflow.training.tables.host_rows import HostRows
    from ctrflow.training.tables.row_cache import RowCache

    cache = RowCache(HostRows(99, 128, 1), [torch.zeros(40, 128), torch.zeros(40)], [(0, 0, 99)])
    moves = cache.plan(indices, offsets, samples).moves
    cache._copy(torch.zeros(samples * 129), moves.slots, packs=True)
    concat, pooled = Concat([8], [[0]], "cpu", use_triton=True), torch.zeros(samples, 8)
    concat.forward(pooled.flatten().bfloat16(), pooled, None)
    concat.backward(pooled, pooled.flatten(), pooled.T)
    copy_runs(indices, offsets.long(), offsets.long(), samples)


def use_attention(codes, offsets):
    from ctrflow.kernels.attention.din import LocalActivation
    from ctrflow.kernels.attention.multi_head import MultiHeadAttention

    spans = offsets[:-1], offsets.diff()
    for kind in (torch.bfloat16, torch.float32):
        items, rows = (
            torch.zeros(len(some), 32, dtype=kind, requires_grad=True) for some in (codes, spans[0])
        )
        traits, unit = torch.zeros(2, 99, 8, dtype=kind), map(torch.zeros, [(32, 32), (32, 32), 32, 32, 1])
        queries = torch.zeros(len(rows), 4, 40, dtype=kind)
        MultiHeadAttention.apply(queries, items, codes, *spans, *traits).sum().backward()
        LocalActivation.apply(rows, rows, items, *spans, *unit).sum().backward()


def use_tiers(indices, offsets):
    from ctrflow.kernels.tiered.pooling import LookupGroup, Tiers, gather, pool

    values, words, lines = torch.zeros(8), torch.zeros(8, dtype=torch.int32), torch.zeros(1, 11, dtype=int)
    out = torch.zeros(len(offsets) - 1, 128)
    for tiers, group in (
        (Tiers(values.byte(), values, values, words, values, words), LookupGroup(lines, 128, True, True)),
        (Tiers(values, None, values, words, values, words), LookupGroup(lines, 128, True, True)),
        (Tiers(values.half(), None, values, words, None, None), LookupGroup(lines, 3, False, False)),
    ):
        pool(tiers, [group], indices, offsets, out, lines[0])
        gather(tiers, group, indices, offsets[-1])


def use_dense_layers(samples):
    from ctrflow.kernels.dense import cross, dot_interaction, fm, inputs, linear, log_loss
    from ctrflow.kernels.optim import flat

    x = torch.zeros(samples, 32, dtype=torch.bfloat16, requires_grad=True)
    weight, bias, row, one = map(torch.nn.Parameter, map(torch.zeros, [(32, 32), 32, (1, 32), 1]))
    for out in (
        linear.Logits.apply(linear.Linear.apply(x, weight, bias, True), row, one),
        cross.Cross.apply(x, x, weight, weight, bias),
        dot_interaction.Dots.apply(x, x, 32),
        fm.SecondOrder.apply(x, 8),
        inputs.FusedInputs.apply(
            x, torch.zeros(samples, 32), bias, (3, 8, 1, 56), inputs.Gains(0.1, 4.0, 0.5)
        )[0],
    ):
        out.backward(torch.ones_like(out))
    logits = torch.zeros(samples, 1)
    log_loss.log_loss(logits, logits, logits, one, torch.zeros(4, 2, dtype=torch.float64))
    constants = flat.DenseSettings(0.9, 0.999, 1e-8, 0.1)
    flat.FlatOptimizer([weight], "adam", constants, x.dtype, use_triton=True).step(one[0], one[0] > 0)


def use_texts(samples, length):
    from ctrflow.kernels.text.texts import Texts

    texts = Texts.of_lengths(torch.zeros(samples * length, dtype=torch.uint8), torch.full((samples,), length))
    texts.murmur_hashes(), texts.fingerprints(length), texts.equals(texts.packed())
    texts.sort_keys(length), texts.integers()


def main(target):
    compiled = compile_instead_of_launching(target)
    rounds = []
    for samples, length in [(64, 2), (1, 1), (1001, 17), (4096, 1)]:
        use_everything(samples, length)
        use_texts(samples, length)
        rounds.append(Counter(kernel.name for kernel in compiled.values() if len(kernel.kernel) > 1000))
    print(json.dumps(rounds))


@pytest.mark.parametrize(
    "target", ["sm_90", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sm_80", "gfx942"))]
)
def test_every_kernel_compiles_and_no_batch_size_compiles_it_again(target, tmp_path):
    pytest.importorskip("triton", reason="Triton is built for Linux only")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    code = f"from {__name__} import main; main({target!r})"
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, *later = json.loads(done.stdout)
    source = "".join(path.read_text() for path in Path(ctrflow.kernels.__file__).parent.rglob("*.py"))
    assert len(first) == source.count("_kernel(")
    assert later == [first] * 3
