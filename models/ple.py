"""Progressive Layered Extraction (Tang et al., 2020). MMoE (Ma et al., 2018) is its simplest case."""

from collections.abc import Sequence
from typing import cast

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ctrflow.models.batch import FeatureBatch, Fields
from ctrflow.models.default_inputs import DefaultInputs, InputOptions
from ctrflow.models.layers import Dense, aligned, join, mlp


class PLEOptions(InputOptions):
    """PLE gives [each label](models.md#several-labels) its own mix of experts, each of which is an MLP of the
    widths `hidden`. With `levels: 1` and `task_experts: 0`, it is MMoE.
    """

    levels: int = Field(default=2, ge=1, le=8)
    """The number of extraction levels, each with its own experts and gates."""
    shared_experts: int = Field(default=2, ge=1, le=64)
    """The number of experts in each level that all labels use."""
    task_experts: int = Field(default=1, ge=0, le=64)
    """The number of experts in each level that each label has to itself."""
    tower: tuple[PositiveInt, ...] = ()
    """The widths of each label's own layers, between its last mix and its logit."""


class PLE(DefaultInputs):
    """Levels of experts and gates, and then a tower for each task."""

    Options = PLEOptions

    def __init__(self, fields: Fields, options: PLEOptions) -> None:
        super().__init__(fields, options)
        width = self.count * options.embedding_dim + len(fields.numbers) + self.summary_width
        self.width = aligned(width + (self.pairs.width if self.pairs else 0))
        self.levels = nn.ModuleList(
            ExtractionLevel(
                options.hidden[-1] if n else self.width, fields.tasks, options, n + 1 == options.levels
            )
            for n in range(options.levels)
        )
        widths = (options.hidden[-1], *options.tower)
        self.towers = nn.ModuleList(
            nn.Sequential(mlp(widths[0], widths[1:], options.dropout), Dense(widths[-1], 1))
            for _ in range(fields.tasks)
        )

    def forward(self, batch: FeatureBatch) -> Tensor:
        embeddings, summaries, dots = self.inputs(batch)
        mixes = [join(*embeddings, batch.numbers, *summaries, *dots, width=self.width)] * (
            self.fields.tasks + 1
        )
        for level in self.levels:
            mixes = level(mixes)
        logits = torch.cat([tower(mix) for tower, mix in zip(self.towers, mixes, strict=True)], dim=1)
        return self.with_linear_term(logits, batch)


class ExtractionLevel(nn.Module):
    """One level, from an input for each task and then a shared one, to as many mixes of experts.

    A task's gate mixes its own experts and the shared ones. The shared gate mixes all experts, and the last
    level does not have one.
    """

    def __init__(self, width: int, tasks: int, options: PLEOptions, is_last: bool) -> None:
        super().__init__()
        own, shared = options.task_experts, options.shared_experts
        self.experts = nn.ModuleList(
            nn.ModuleList(mlp(width, options.hidden, options.dropout) for _ in range(count))
            for count in [*[own] * tasks, shared]
        )
        choices = [*[own + shared] * tasks, *[own * tasks + shared] * (not is_last)]
        self.gates = nn.ModuleList(nn.Linear(width, count, bias=False) for count in choices)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Each input is [batch, width], and each mix is [batch, hidden[-1]]."""
        groups = cast(Sequence[nn.ModuleList], self.experts)
        *own, shared = ([expert(x) for expert in some] for some, x in zip(groups, inputs, strict=True))
        choices = [*(outputs + shared for outputs in own), [one for some in (*own, shared) for one in some]]
        return [
            (gate(x).softmax(1)[:, :, None] * torch.stack(outputs, 1)).sum(1)
            for gate, x, outputs in zip(self.gates, inputs, choices, strict=False)
        ]
