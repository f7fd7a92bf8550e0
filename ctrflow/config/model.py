"""The config's `model` section. It names a model, and that model's own file declares the other keys."""

import pkgutil
from dataclasses import dataclass
from typing import Any, ClassVar, Self, get_args

from pydantic import ConfigDict, Field, JsonValue, PositiveInt, field_validator, model_validator

from ctrflow.errors import quote, suggest
from ctrflow.records import Settings

# The built-in models. They are named by import path, so that scoring on a CPU never imports torch.
ARCHITECTURES = {
    "dcn_v2": "ctrflow.models.dcn_v2:DCNv2",
    "dcn": "ctrflow.models.dcn:DCN",
    "deepfm": "ctrflow.models.deepfm:DeepFM",
    "din": "ctrflow.models.din:DIN",
    "dlrm": "ctrflow.models.dlrm:DLRM",
    "ple": "ctrflow.models.ple:PLE",
    "wide_deep": "ctrflow.models.wide_deep:WideDeep",
}
HUGECTR, CUSTOM = "hugectr", "module:Class"
# The kinds of model that a user describes: in a HugeCTR file, or in a module of their own.
DESCRIBED = {HUGECTR: "ctrflow.hugectr.network:HugeCTR", CUSTOM: "ctrflow.models.custom:CustomModel"}


@dataclass(frozen=True)
class Resolved:
    """What `resolve_config` found in `data`, and in the files that `model` names. It counts in stage keys."""

    graph: dict[str, JsonValue] | None = None  # the layers of a HugeCTR file
    notes: tuple[str, ...] = ()  # where training departs from a HugeCTR file
    code: str | None = None  # the digest of a user's module
    given: tuple[tuple[int, int], ...] = ()  # `data.given` by the tasks' numbers, in order


class ModelOptions(Settings):
    """The base class of each model's options.

    A new option's default must leave the model as it was before, since stored models lack the option.
    """

    # The defaults that replace the usual ones when there is much training data.
    LARGE: ClassVar[dict[str, JsonValue]] = {}

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, written: Any) -> Any:
        never_null = {
            key for key, field in cls.model_fields.items() if type(None) not in get_args(field.annotation)
        }
        return {key: value for key, value in written.items() if value is not None or key not in never_null}


class CommonOptions(ModelOptions):
    """Every built-in model takes these keys."""

    LARGE: ClassVar[dict[str, JsonValue]] = {"hidden": [256, 128]}

    embedding_dim: int = Field(default=32, gt=0, le=1024)
    """The length of each feature's embedding."""
    hidden: tuple[PositiveInt, ...] = Field(default=(64,), min_length=1)
    """The widths of the MLP's layers, or in DLRM those of the top MLP. From 500,000 training rows the default
    is `[256, 128]`.
    """
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The dropout rate after each of the MLP's layers."""


class ModelConfig(Settings):
    """Each model has options of its own, which are listed below. A built-in model ignores the options of the
    other built-in models, so `type` can be changed by itself. When a change here alters the model, a retrain
    starts from scratch. [Quality](benchmarks/quality.md) gives the reasons for the defaults here and under
    `train`.
    """

    model_config = ConfigDict(extra="allow")  # the model's options, as they were written

    type: str = "dcn_v2"
    """The kind of model: a [built-in model](models.md) (`dcn_v2`, `dcn`, `deepfm`, `din`, `dlrm`, `ple`,
    `wide_deep`),
    [`hugectr`](migrating.md#hugectr-model-files), or your own [`module:Class`](models.md#your-own-model).
    """
    resolved: Resolved | None = None  # filled in by `resolve_config`, and never by a user

    @property
    def is_custom(self) -> bool:
        """Whether `type` is the import path of a user's module."""
        return ":" in self.type

    @property
    def written(self) -> dict[str, Any]:
        """The options that the section holds, unchecked."""
        return dict(self.model_extra or {})

    def architecture(self) -> Any:
        """Returns the model's subclass of `ctrflow.models.base.Architecture`. Calling this imports torch."""
        return pkgutil.resolve_name((ARCHITECTURES | DESCRIBED)[CUSTOM if self.is_custom else self.type])

    def read_options(self) -> Any:
        """Returns the model's checked options, with their defaults. The keys of other models are left out.

        It raises pydantic's ValidationError for a bad value, and for a key that no model has.
        """
        kind = self.architecture().Options
        foreign = self.written.keys() - kind.model_fields
        ignored = foreign & option_owners().keys() if foreign else set()
        return kind.model_validate({key: value for key, value in self.written.items() if key not in ignored})

    def with_options(self, **options: Any) -> Self:
        """Returns a copy of the section with these options written in it, unchecked."""
        return self.model_copy(update=options)

    def check_options(self) -> None:
        """Raises a ValueError if a user's config has a bad option, or one that can only be a mistake.

        A built-in model may carry the options of another built-in model, whose values are checked too.
        """
        if not self.written and self.type != HUGECTR:  # so that a plain config is checked without torch
            return
        foreign = sorted(self.written.keys() - type(self.read_options()).model_fields)
        for key in (key for key in foreign if self.written[key] not in (None, {})):
            owners = option_owners()[key]
            if self.type not in ARCHITECTURES or not ARCHITECTURES.keys() & set(owners):
                advice = ". Your module's settings go under model.options" * self.is_custom
                raise ValueError(
                    f"{key} has no effect on type {self.type}. It goes with type {', '.join(owners)}{advice}"
                )
            ModelConfig(type=owners[0]).with_options(**{key: self.written[key]}).read_options()

    @field_validator("type")
    @classmethod
    def _known(cls, name: str) -> str:
        module, _, attribute = name.partition(":")
        is_path = all(part.isidentifier() for part in [*module.split("."), attribute])
        if name in (known := [*ARCHITECTURES, HUGECTR]) or (is_path and not module.endswith(".py")):
            return name
        if set(name) & set(":./"):
            raise ValueError('name your own model as module:Class, such as "my_models:Net" for my_models.py')
        raise ValueError(f"there is no model {quote(name)}. {suggest(name, known)}")


def all_options() -> dict[str, type[ModelOptions]]:
    """Returns the class of options of each kind of model. Calling this imports torch."""
    return {name: pkgutil.resolve_name(path).Options for name, path in (ARCHITECTURES | DESCRIBED).items()}


def option_owners() -> dict[str, list[str]]:
    """Returns the kinds of model that take each option, by the option's key. Calling this imports torch."""
    owners: dict[str, list[str]] = {}
    for name, kind in all_options().items():
        for key in kind.model_fields:
            owners.setdefault(key, []).append(name)
    return owners
