"""The optimiser of a model's dense parameters, which it moves into one buffer and steps in one launch."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

DenseRule = Literal["adam", "sgd", "momentum", "nesterov"]
_ALIGN = 64  # elements. Each parameter starts on a cache line, which cuBLAS's fastest kernels need


class FlatBuffers(NamedTuple):
    """The dense optimiser's tensors. The field names are also stored in checkpoints.

    `lr` and `steps` are scalars. The others have a value for each element of all parameters, and are float32
    but for `rounded`.
    """

    lr: Tensor  # `lr` and `steps` live on the device, so that a captured CUDA graph sees them change
    steps: Tensor
    weight: Tensor
    grad: Tensor
    rounded: Tensor | None  # the weights in 16 bits, so that no step has to cast them
    moments: Tensor | None  # the momentum, or Adam's running mean of gradients
    squares: Tensor | None  # Adam's running mean of squared gradients


class DenseSettings(NamedTuple):
    """The dense optimiser's hyperparameters that stay fixed during a training."""

    beta1: float  # also the momentum
    beta2: float
    eps: float
    weight_decay: float


class FlatOptimizer:
    """The rules of `torch.optim.AdamW` and `SGD`, over one flat buffer. Weight decay is always decoupled.

    Each parameter becomes a view of `flat.weight`. Set the learning rate by filling `flat.lr`. With
    `use_triton`, nothing waits for the GPU, and a 16-bit `dtype` keeps a copy of the weights in that type.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        rule: DenseRule,
        constants: DenseSettings,
        dtype: torch.dtype = torch.float32,
        *,
        use_triton: bool = False,
    ) -> None:
        self._rule, self._constants, self._use_triton = rule, constants, use_triton
        self._trained = trained = [parameter for parameter in parameters if parameter.requires_grad]
        *starts, size = accumulate((-(-p.numel() // _ALIGN) * _ALIGN for p in trained), initial=0)
        weight = torch.zeros(size, device=trained[0].device)
        self.flat = flat = FlatBuffers(
            lr=weight.new_zeros(()),
            steps=weight.new_zeros((), dtype=torch.int64),
            weight=weight,
            grad=torch.zeros_like(weight),
            rounded=weight.to(dtype) if use_triton and dtype != torch.float32 else None,
            moments=None if rule == "sgd" else torch.zeros_like(weight),
            squares=torch.zeros_like(weight) if rule == "adam" else None,
        )
        for parameter, start in zip(trained, starts, strict=True):
            place = slice(start, start + parameter.numel())
            parameter.data = weight[place].view(parameter.shape).copy_(parameter.detach())
            vars(parameter)["grad_buffer"] = flat.grad[place].view(parameter.shape)
            if flat.rounded is not None:
                vars(parameter)["rounded"] = flat.rounded[place].view(parameter.shape)
        self.round()

    def round(self) -> None:
        """Refresh the 16-bit copy. Call this after anything but `step` has written to the parameters."""
        if self.flat.rounded is not None:
            self.flat.rounded.copy_(self.flat.weight)

    def gradient(self) -> Tensor:
        """All parameters' gradients, as one flat tensor.

        ctrflow's Triton layers write theirs there directly, and the others are copied in now.
        """
        moves = []
        for parameter in self._trained:
            if parameter.grad is not (home := grad_buffer(parameter)):
                moves.append((home, torch.zeros_like(home) if parameter.grad is None else parameter.grad))
                parameter.grad = home
        if moves:
            homes, grads = zip(*moves, strict=True)
            torch._foreach_copy_(homes, grads)
        return self.flat.grad

    def step(self, scale: Tensor | None = None, skip: Tensor | None = None) -> None:
        """Step by the gradients times `scale`, and clear them. If `skip` is true, only clear them."""
        grad = self.gradient()
        for parameter in self._trained:
            parameter.grad = None
        self.flat.steps.add_(1 if skip is None else ~skip)
        if self._use_triton:
            from ctrflow.kernels.optim.flat_kernel import step

            step(self.flat, self._rule, self._constants, scale, skip)
        elif not skip:
            self._step_in_torch(grad if scale is None else grad.mul_(scale))

    def _step_in_torch(self, grad: Tensor) -> None:
        (beta1, beta2, eps, weight_decay), flat = self._constants, self.flat
        lr = float(flat.lr)
        if flat.moments is not None and flat.squares is not None:
            torch._fused_adamw_(  # one pass over the buffers
                [flat.weight], [grad], [flat.moments], [flat.squares], [], [flat.steps.float()], lr=lr,
                beta1=beta1, beta2=beta2, weight_decay=weight_decay, eps=eps, amsgrad=False, maximize=False,
            )  # fmt: skip
            return
        if weight_decay:
            flat.weight.mul_(1 - lr * weight_decay)
        if flat.moments is not None:
            flat.moments.mul_(beta1).add_(grad)
            grad = grad.add_(flat.moments, alpha=beta1) if self._rule == "nesterov" else flat.moments
        flat.weight.add_(grad, alpha=-lr)


def grad_buffer(parameter: Tensor) -> Tensor:
    """The parameter's part of its optimiser's gradient buffer, or a new tensor if it has no optimiser."""
    home: Tensor | None = vars(parameter).get("grad_buffer")
    return torch.empty_like(parameter) if home is None else home


def rounded(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """The parameter in `dtype`, detached: the optimiser's copy if it keeps one, and otherwise a cast."""
    copy: Tensor | None = vars(parameter).get("rounded")
    return copy if copy is not None and copy.dtype == dtype else parameter.detach().to(dtype)
