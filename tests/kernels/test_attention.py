"""Both attention kernels against their equations, one row at a time in float64."""

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

KINDS = [torch.float32, *[torch.bfloat16, torch.float16] * (DEVICE == "cuda")]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
# The lengths end inside a tile, at its edge and just past it. The first and last items are no row's.
LENGTHS = [3, 0, 70, 1, 32, 33, *[1000, 257] * (DEVICE == "cuda")]


@pytest.fixture(autouse=True)
def triton(on_triton):
    torch.manual_seed(0)


def spans(lengths=LENGTHS):
    lengths = torch.tensor(lengths, dtype=torch.int32)
    return 2 + lengths.cumsum(0, dtype=torch.int32) - lengths, lengths


def assert_matches(kernel, reference, inputs, differentiable, kind):
    """Compares the result, and the gradients of the inputs at the places `differentiable`."""
    results = []
    for function, moved in (
        (kernel, [tensor.to(DEVICE, copy=True) for tensor in inputs]),
        (reference, [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]),
    ):
        wanted = [moved[place].requires_grad_() for place in differentiable]
        out = function(*moved)
        error = torch.linspace(-1, 1, out.numel()).view(out.shape).to(kind).to(out)
        results.append([out, *torch.autograd.grad(out, wanted, error)])
    for ours, expected in zip(*results, strict=True):
        assert (ours.cpu() - expected).norm() <= TOLERANCES[kind] * expected.norm()


def multi_head(queries, items, codes, starts, lengths, code_traits, place_traits):
    rows = []
    for query, start, length in zip(queries, starts, lengths, strict=True):
        own = slice(start, start + length)
        traits = code_traits[codes[own].clamp(max=len(code_traits) - 1)] + place_traits[:length].flip(0)
        keys = torch.cat([items[own], traits], dim=1)
        exponentials = (query @ keys.T).exp()
        rows.append(exponentials / (1 + exponentials.sum(1, keepdim=True)) @ keys)
    return torch.stack(rows)


def multi_head_inputs(starts, lengths, kind, heads=4, dim=32, traits=8):
    count = int((starts + lengths).max()) + 3
    queries, items = torch.randn(len(starts), heads, dim + traits) / dim**0.5, torch.randn(count, dim)
    tables = (torch.randint(-8, 8, (rows, traits)).to(kind) / 8 for rows in (9, max(LENGTHS)))
    return queries.to(kind), items.to(kind), torch.randint(12, (count,)).int(), starts, lengths, *tables


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("shape", [(4, 32, 8), (1, 5, 16), (16, 200, 8)], ids=str)
def test_multi_head_attention_and_its_gradients(kind, shape):
    from ctrflow.kernels.attention.multi_head import MultiHeadAttention

    assert_matches(
        MultiHeadAttention.apply, multi_head, multi_head_inputs(*spans(), kind, *shape), [0, 1], kind
    )


def test_scores_far_from_zero_overflow_nothing():
    from ctrflow.kernels.attention.multi_head import MultiHeadAttention

    queries, *others = multi_head_inputs(*spans(), torch.float32)
    queries[0, :, 32:], others[-1][:], others[-2][:] = -20, 1, 0  # every score of the first row is near -160
    queries[2, :, 32:] = 20
    assert_matches(MultiHeadAttention.apply, multi_head, [queries, *others], [1], torch.float32)


def local_activation(candidates, shifts, items, starts, lengths, of_item, of_product, slopes, output, bias):
    rows = []
    for candidate, shift, start, length in zip(candidates, shifts, starts, lengths, strict=True):
        own = items[start : start + length]
        hidden = own @ of_item + (own * candidate) @ of_product + shift
        rows.append((torch.where(hidden > 0, hidden, slopes * hidden) @ output + bias) @ own)
    return torch.stack(rows)


def local_activation_inputs(starts, lengths, kind, dim=32, hidden=36):
    rows = [torch.randn(*shape) for shape in [(len(starts), dim), (len(starts), hidden)]]
    items = torch.randn(int((starts + lengths).max()) + 3, dim)
    unit = [*torch.randn(2, dim, hidden) / dim**0.5, *torch.randn(2, hidden), torch.randn(1)]
    return *(tensor.to(kind) for tensor in (*rows, items)), starts, lengths, *unit


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("shape", [(32, 36), (5, 3), (100, 64)], ids=str)
def test_the_local_activation_unit_and_its_gradients(kind, shape, monkeypatch):
    from ctrflow.kernels.attention import din

    monkeypatch.setattr(din, "PROGRAMS", 4)  # so that a program has several rows
    # Rounding to 16 bits moves a few hidden values across PReLU's kink, which changes their gradients wholly.
    monkeypatch.setitem(
        TOLERANCES, kind, TOLERANCES[kind] * {torch.float32: 1, torch.float16: 10}.get(kind, 4)
    )
    inputs = local_activation_inputs(*spans(), kind, *shape)
    assert_matches(din.LocalActivation.apply, local_activation, inputs, [0, 1, 2, 5, 6, 7, 8, 9], kind)


def test_rows_may_share_their_items_in_a_forward_pass():
    from ctrflow.kernels.attention.din import LocalActivation
    from ctrflow.kernels.attention.multi_head import MultiHeadAttention

    shared = torch.tensor([[4, 4, 4, 0], [40, 40, 40, 4]], dtype=torch.int32)
    for kernel, reference, inputs in (
        (MultiHeadAttention.apply, multi_head, multi_head_inputs(*shared, torch.float32)),
        (LocalActivation.apply, local_activation, local_activation_inputs(*shared, torch.float32)),
    ):
        ours = kernel(*(tensor.to(DEVICE) for tensor in inputs)).cpu()
        torch.testing.assert_close(ours, reference(*inputs), rtol=1e-4, atol=1e-3)
