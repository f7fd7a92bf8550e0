import pytest
import torch

from ctrflow.kernels.distributed.concat import Concat

BLOCKS = [[0, 2], [], [2, 3], [2]]  # lookup 1 is in none


@pytest.mark.parametrize("use_triton", [False, True])
@pytest.mark.parametrize(("dims", "spare"), [([16, 8, 24, 8], 8), ([3, 1, 130, 1], 0)])
@pytest.mark.parametrize("has_shares", [False, True])
def test_both_directions_match_float64(on_triton, use_triton, dims, spare, has_shares):
    torch.manual_seed(0)
    samples, device = 70, on_triton["device"]
    blocks = [
        [torch.randn(samples, dims[n], dtype=torch.float64, requires_grad=True) for n in b] for b in BLOCKS
    ]
    shares = torch.rand(len(dims), samples) if has_shares else torch.ones(len(dims), samples)
    vectors = [torch.full((samples, dim), 7.0 * (n == 1), dtype=torch.float64) for n, dim in enumerate(dims)]
    for lookups, parts in zip(BLOCKS, blocks, strict=True):
        for lookup, part in zip(lookups, parts, strict=True):
            vectors[lookup] = vectors[lookup] + part * shares[lookup, :, None]
    expected = torch.cat([*vectors, torch.full((samples, spare), 7.0)], dim=1)
    expected.backward(grad := torch.randn_like(expected))

    def flat(of):
        return torch.cat([torch.cat(list(map(of, parts)), dim=1).flatten() for parts in blocks if parts])

    concat, given = Concat(dims, BLOCKS, device, use_triton), shares.to(device) if has_shares else None
    source, pooled = flat(torch.detach).float().to(device), torch.full(expected.shape, 7.0, device=device)
    concat.forward(source, pooled, given)
    torch.testing.assert_close(pooled.cpu().double(), expected, rtol=0, atol=2e-6)
    concat.backward(grad.float().to(device), source.fill_(torch.nan), given)
    torch.testing.assert_close(source.cpu().double(), flat(lambda part: part.grad), rtol=0, atol=2e-6)


def test_runs_are_copied_in_any_order(on_triton):
    from ctrflow.kernels.distributed.permute_ids import copy_runs

    values, runs = torch.arange(5000, dtype=torch.int32), [(4000, 1000), (7, 0), (1, 2500), (3, 1)]
    starts, sizes = torch.tensor(runs, device=on_triton["device"]).T
    expected = torch.cat([values[start : start + size] for start, size in runs])
    assert torch.equal(copy_runs(values.to(on_triton["device"]), starts, sizes, 3501).cpu(), expected)
