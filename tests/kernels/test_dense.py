"""The dense layers' kernels, forward and backward, against the same layers in float64 torch."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch import nn

from ctrflow.kernels import Table, TableBatchedEmbedding
from ctrflow.kernels.optim.flat import DenseSettings, FlatOptimizer, rounded
from ctrflow.models import default_inputs, layers
from ctrflow.models.batch import Fields
from ctrflow.models.dcn_v2 import DCNv2, DCNv2Options

ON_GPU = torch.cuda.is_available()
# Triton's interpreter has no bfloat16 arithmetic.
TOLERANCES = {torch.float32: 2e-6, torch.float16: 3e-3} | ({torch.bfloat16: 2e-2} if ON_GPU else {})
SAMPLES = [1, 5003, 4096] if ON_GPU else [1, 35]


class SecondOrder(nn.Module):
    def __init__(self, dim, columns):
        super().__init__()
        self.dim, self.columns = dim, columns

    def forward(self, x):
        return layers.second_order(x[:, : self.columns], self.dim)


class Sliced(nn.Sequential):
    """The gradient reaches the layer as some columns of a wider matrix."""

    def forward(self, x):
        return layers.join(x, super().forward(x))


CASES = {
    "relu": (lambda: layers.Dense(13, 136, relu=True), [13]),
    "linear, odd width": (lambda: layers.Dense(16, 7), [16]),
    "strided gradient": (lambda: Sliced(layers.Dense(8, 24, relu=True)), [8]),
    "logit": (lambda: layers.Dense(300, 1), [300]),
    "three heads": (lambda: layers.Heads(300, 3), [300]),
    "cross, one layer": (lambda: layers.CrossLayers(24, 1, None), [24]),
    "cross, full": (lambda: layers.CrossLayers(24, 2, None), [24]),
    "cross, low rank": (lambda: layers.CrossLayers(136, 3, 8), [136]),
    "cross, whole tiles": (lambda: layers.CrossLayers(128, 2, 72), [128]),
    "cross with a tail": (lambda: layers.CrossLayers(24, 2, 8), [24, 16]),
    "cross, one layer with a tail": (lambda: layers.CrossLayers(136, 1, None), [136, 8]),
    "dots": (lambda: layers.DotInteraction(26, 16, True), [16, 26 * 16]),
    "dots, no bottom": (lambda: layers.DotInteraction(3, 5, False), [0, 15]),
    "dots, long vectors": (lambda: layers.DotInteraction(2, 200, True), [200, 400]),
    "dots, many vectors": (lambda: layers.DotInteraction(69, 4, True), [4, 69 * 4]),
    "fm": (lambda: SecondOrder(10, 390), [400]),
    "fm, several tiles": (lambda: SecondOrder(600, 3000), [3000]),
}


def error(actual, expected):
    return float((actual.detach().cpu() - expected.detach()).norm() / expected.detach().norm())


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_a_layer_matches_float64(on_triton, monkeypatch, case, dtype):
    monkeypatch.setattr(layers, "uses_kernels", lambda x: x.dtype != torch.float64)
    monkeypatch.setattr(layers, "runs_in_16_bits", lambda x: True)
    torch.manual_seed(0)
    make, widths = CASES[case]
    for samples in SAMPLES:
        module = make().to(dtype).float()  # both sides start from values that the type can hold
        reference, module = copy.deepcopy(module).double(), module.to(on_triton["device"])
        exact = [torch.randn(samples, width).to(dtype).double().requires_grad_() for width in widths]
        given = [x.detach().to(on_triton["device"], dtype).requires_grad_() for x in exact]
        for _ in range(2):  # gradients add up
            out, expected = module(*given), reference(*exact)
            grad = torch.randn(out.shape).to(dtype)
            out.backward(handed := grad.to(out, copy=True))
            expected.backward(grad.double())
            assert torch.equal(handed.cpu().to(dtype), grad)
            if not ON_GPU and samples > 1:
                break
        pairs = zip([*given, *module.parameters()], [*exact, *reference.parameters()], strict=True)
        errors = [error(out, expected), *(error(a.grad, b.grad) for a, b in pairs if b.numel())]
        assert all(found < TOLERANCES[dtype] * (1 + samples**0.5 / 10) for found in errors), errors


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("ids", "dim", "numbers", "tasks", "structure"),
    [
        (39, 32, 65, 1, "stacked"),
        (2, 5, 0, 1, "parallel"),
        (5, 24, 150, 3, "stacked"),
        (70, 8, 1, 2, "stacked"),
    ],
)
def test_the_default_models_fused_inputs_match_float64(
    on_triton, monkeypatch, ids, dim, numbers, tasks, structure, dtype
):
    from ctrflow.kernels.dense.inputs import FusedInputs

    for module in (layers, default_inputs):
        monkeypatch.setattr(module, "uses_kernels", lambda x: x.dtype != torch.float64)
        monkeypatch.setattr(module, "runs_in_16_bits", lambda x: True)
    torch.manual_seed(0)
    fields = Fields(tuple(f"n{n}" for n in range(numbers)), tuple(f"c{n}" for n in range(ids)), tasks=tasks)
    model = DCNv2(fields, DCNv2Options(embedding_dim=dim, structure=structure, cross_rank=8, hidden=(8,)))
    nn.init.normal_(model.linear.weight, std=0.1)
    model.deep[0].relu = False  # near 0, rounding would switch a unit on or off
    reference, model = copy.deepcopy(model.to(dtype).double()), model.float().to(on_triton["device"])
    samples = SAMPLES[1] if ON_GPU else 5
    dense = (
        torch.randn(samples, numbers + 2).to(dtype).double()
    )  # as in a batch, its rows have further columns
    exact = torch.randn(samples, model.pooled_width + model.spare_columns).to(dtype).double().requires_grad_()
    pooled = exact.detach().to(on_triton["device"], dtype).requires_grad_()
    with patch.object(FusedInputs, "apply", side_effect=FusedInputs.apply) as fused:
        out = model.logits(dense.to(pooled.device, torch.float32)[:, :numbers], pooled)
    assert fused.call_count == 1
    expected, grad = reference.logits(dense[:, :numbers], exact), torch.randn(samples, tasks)
    out.backward(grad.to(out))
    expected.backward(grad.double())
    groups = [
        (pooled.grad[:, group.columns], exact.grad[:, group.columns]) for group in model.groups.values()
    ]
    weights = zip(model.parameters(), reference.parameters(), strict=True)
    errors = [
        error(*pair)
        for pair in [(out, expected), *groups, *((a.grad, b.grad) for a, b in weights if b.numel())]
    ]
    assert all(found < TOLERANCES[dtype] * (1 + samples**0.5 / 10) for found in errors), errors


@pytest.mark.parametrize("rule", ["adam", "sgd", "momentum", "nesterov"])
def test_the_flat_optimizer_matches_torchs_in_float64(place, rule):
    ours = [nn.Parameter(torch.randn(shape, device=place["device"])) for shape in [(3, 5), (1,), (1100,)]]
    frozen = nn.Parameter(torch.ones(2, device=place["device"]), requires_grad=False)
    theirs = [nn.Parameter(p.detach().cpu().double()) for p in ours]
    constants, use_triton = DenseSettings(0.8, 0.999, 1e-3, 0.5), place["backend"] == "triton"
    optimizer = FlatOptimizer([*ours, frozen], rule, constants, torch.float16, use_triton=use_triton)
    if rule == "adam":
        peer = torch.optim.Adam(theirs, betas=(0.8, 0.999), eps=1e-3)
    else:
        peer = torch.optim.SGD(theirs, momentum=0 if rule == "sgd" else 0.8, nesterov=rule == "nesterov")
    for step in range(25):
        peer.param_groups[0]["lr"] = lr = 0.1 / (1 + step)
        optimizer.flat.lr.fill_(lr)
        skipped = step in (0, 7)
        for mine, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(other)
            if step == 12:  # unused in this step
                other.grad.zero_()
                continue
            mine.grad = other.grad.to(mine) * (torch.inf if skipped else 1 + 3 * (step < 10))
        if step < 10:
            optimizer.step(ours[0].new_tensor(0.25), ours[0].new_tensor(skipped, dtype=torch.bool))
        else:
            optimizer.step()
        if not skipped:
            for other in theirs:
                other.data *= 1 - lr * 0.5
            peer.step()
    for mine, other in zip(ours, theirs, strict=True):
        assert error(mine, other) < 2e-6
        assert torch.equal(rounded(mine, torch.float16), mine.half())
    assert frozen.tolist() == [1, 1]


@pytest.mark.parametrize("tasks", [1, 3])
def test_the_loss_matches_float64(on_triton, tasks):
    from ctrflow.kernels.dense.log_loss import log_loss

    torch.manual_seed(0)
    extremes = torch.tensor([[-200.0], [200.0]] * 2).expand(-1, tasks)
    exact = torch.cat([torch.randn(900, tasks) * 3, extremes]).double().requires_grad_()
    columns = torch.cat([torch.rand(904, tasks).round(), torch.rand(904, tasks)], 1)
    losses = nn.functional.binary_cross_entropy_with_logits(
        exact, *columns.double().chunk(2, 1), reduction="none"
    )
    (8 * losses.sum()).backward()
    logits, columns = exact.detach().float().to(on_triton["device"]), columns.to(on_triton["device"])
    totals = logits.new_ones(3, 2, dtype=torch.float64)
    assert error(log_loss(logits, *columns.chunk(2, 1), logits.new_tensor(8), totals), exact.grad) < 1e-6
    assert (totals.sum(0) - 3).tolist() == pytest.approx(
        [losses[:, 0].sum().item(), columns[:, tasks].sum().item()]
    )
    log_loss(logits * torch.nan, *columns.chunk(2, 1), logits.new_tensor(8), totals)
    assert totals[:, 0].isnan().all()


@pytest.mark.parametrize("spare", [3, 8])
def test_spare_columns_take_a_tail_and_change_no_step(place, spare):
    tables, width, results = [Table(9, 8), Table(5, 8)], 16 + spare, []
    indices = torch.tensor([1, 8, 1, 4, 0, 4], device=place["device"])
    offsets, grad = torch.arange(7, device=place["device"]), torch.randn(3, width, device=place["device"])
    for columns in (0, spare):
        torch.manual_seed(1)
        tbe = TableBatchedEmbedding(tables, "sgd", 0.5, spare_columns=columns, **place)
        tail = torch.randn(3, 3, device=place["device"], requires_grad=True)
        (out := layers.extend(tbe(indices, offsets), [tail], spare, width)).backward(grad)
        results.append([out, tail.grad, *tbe.weights()])
    assert all(map(torch.equal, *results))
    with pytest.raises(ValueError, match="spare_columns"):
        TableBatchedEmbedding([Table(9, 8, "none")], spare_columns=spare)


@pytest.mark.parametrize(
    ("dim", "element_bytes", "compiled"),  # the shared memory that Triton 3.7 gives 70 vectors on sm_86
    [(32, 4, 81_920), (128, 4, 131_072), (256, 2, 131_072), (256, 4, 212_992)],
)
def test_dots_that_a_smaller_gpu_cannot_hold_are_left_to_torch(on_triton, dim, element_bytes, compiled):
    from ctrflow.kernels.dense.dot_interaction import fits

    assert not fits(70, dim, element_bytes, compiled - 1)
    assert fits(70, dim, element_bytes, 1.25 * compiled)
