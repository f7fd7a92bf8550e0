"""One training step: forward, backward and both optimisers. Nothing in it waits for the GPU."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ctrflow.config.train import TrainConfig
from ctrflow.errors import InputError
from ctrflow.kernels import streams
from ctrflow.kernels.optim.flat import DenseSettings, FlatOptimizer
from ctrflow.training.defaults import Recipe
from ctrflow.training.distributed.process_group import ProcessGroup
from ctrflow.training.loading.batches import Batch
from ctrflow.training.loop.loss import loss_gradient
from ctrflow.training.network import Network
from ctrflow.training.planner.hardware import DTYPES
from ctrflow.training.planner.plan import Plan

LOSS_SLOTS = 128  # rows of running loss totals, one for each program of the loss kernel
SCALE_GROWTH_STEPS = 2000  # the fp16 loss scale doubles after this many steps without an overflow


class Step:
    """Trains the network on one batch for each call.

    Building a step allocates the network's tables, and the state of the dense and the embedding optimisers.
    """

    def __init__(
        self,
        network: Network,
        config: TrainConfig,
        recipe: Recipe,
        plan: Plan,
        device: torch.device,
        group: ProcessGroup,
    ) -> None:
        self.network, self.device, self._config, self._recipe = network, device, config, recipe
        self._dtype, self._group = DTYPES[plan.precision], group
        self._share = 0.0  # the last argument of `set_rates`
        for key, rate, decay in (
            ("", config.learning_rate, config.weight_decay),
            ("embedding_", recipe.embedding_learning_rate, recipe.embedding_weight_decay),
        ):
            if rate * decay >= 1:
                raise InputError(
                    f"train.{key}weight_decay times train.{key}learning_rate must be under 1, "
                    f"but they are {decay:g} and {rate:g}."
                )
        network.allocate(
            plan,
            device,
            group,
            optimizer=config.embedding_optimizer,
            lr=recipe.embedding_learning_rate,
            eps=recipe.embedding_epsilon,
            betas=config.betas,
            weight_decay=recipe.embedding_weight_decay,
            output_dtype=self._dtype,
            spare_columns=network.architecture.spare_columns,
            deferred=config.is_deferred,
        )
        constants = DenseSettings(*config.betas, config.epsilon, config.weight_decay)
        self._optimizer = FlatOptimizer(
            network.parameters(), config.optimizer, constants, self._dtype, use_triton=device.type == "cuda"
        )
        self._totals = torch.zeros(LOSS_SLOTS, 2, dtype=torch.float64, device=device)  # losses and weights
        self._summed = self._totals.new_zeros(2)  # the totals of all processes, as `mean_loss` collects them
        self._scale = torch.full((), config.loss_scale if plan.precision == "fp16" else 1.0, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=device)
        self.set_rates(1.0)

    def set_rates(self, share: float) -> None:
        """Set both learning rates to `share` times their full values.

        A captured CUDA graph sees the change.
        """
        if share != self._share:
            self._share = share
            self._optimizer.flat.lr.fill_(share * self._config.learning_rate)
            if self.network.embedding:
                self.network.embedding.set_rate(share * self._recipe.embedding_learning_rate)

    def logits(self, batch: Batch) -> Tensor:
        """The network's logits [batch, tasks] in float32, computed in the training's precision."""
        enabled = self._dtype != torch.float32
        with torch.autocast(self.device.type, self._dtype, enabled=enabled, cache_enabled=False):
            return self.network(batch)

    def __call__(self, batch: Batch) -> None:
        with streams.overlapping():
            logits = self.logits(batch)
            logits.backward(loss_gradient(logits.detach(), batch, self._scale, self._totals))
            streams.join("weights", self.device)
            if (penalty := self.network.architecture.penalty()) is not None:
                (penalty * (self._scale / self._group.count)).backward()
            wait_for_sum = self._group.start_sum(self._optimizer.gradient())
            if self.network.embedding:
                self.network.embedding.after_backward()
            wait_for_sum()
            if self._config.is_deferred:
                streams.join("tables", self.device)
                self._step_together()
            else:
                self._optimizer.step()  # meanwhile the tables update themselves, on their own stream

    def _step_together(self) -> None:
        """Unscale and clip all gradients by one factor, and step both optimisers unless any overflowed."""
        embedding = self.network.embedding
        norm = vector_norm(self._optimizer.gradient())
        if embedding:
            norm = torch.hypot(norm, embedding.grad_norm())
        factor = 1 / self._scale
        skip = ~norm.isfinite()
        if self._config.clip_norm is not None:
            factor = torch.minimum(factor, self._config.clip_norm / norm)
        if embedding:
            embedding.step(factor, skip)
        self._optimizer.step(factor, skip)
        is_fatal = skip
        if self._dtype == torch.float16:
            is_fatal = skip & (self._scale < 1)
            torch._amp_update_scale_(
                self._scale, self._good_steps, skip.float(), 2.0, 0.5, SCALE_GROWTH_STEPS
            )
        self._totals.masked_fill_(is_fatal, torch.nan)

    def mean_loss(self, *, restart: bool = False) -> float:
        """The main task's mean log loss since the last restart, or NaN if training has diverged.

        With `restart`, the next mean starts from here. The call waits for the GPU, and every process must
        make it.
        """
        if self.network.embedding:
            self.network.embedding.check()
        # cuBLAS's ReLU turns NaN into 0, so the loss could stay finite. `0 * weights` brings a NaN back.
        self._summed += self._group.sum(self._totals.sum(0) + 0 * self._optimizer.flat.weight.sum())
        self._totals.zero_()
        loss, weight = self._summed.tolist()
        if restart:
            self._summed.zero_()
        return loss / weight if weight else 0.0

    def state(self) -> dict[str, Tensor]:
        """Writable views of all that a step changes, apart from the tables and the random generator.

        The values are the same in every process, once `mean_loss` has been called.
        """
        kept = self.network.state_dict()
        state = {
            **self._optimizer.flat._replace(rounded=None)._asdict(),
            **{f"network.{name}": value for name, value in self.network.named_buffers() if name in kept},
            "totals": self._summed,
            "scale": self._scale,
            "good_steps": self._good_steps,
        }
        return {name: value for name, value in state.items() if value is not None and name != "grad"}

    def state_changed(self) -> None:
        """Refresh all that is derived from the state.

        Call this after writing to `state()` or to the tables.
        """
        self._optimizer.round()
        if self.network.embedding:
            self.network.embedding.state_changed()
        self._share = -1.0  # so that the next `set_rates` writes the rates again
