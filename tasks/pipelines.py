"""A config file, opened for a run."""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path

from pydantic import ValidationError

from ctrflow.config.loading import explain, load_config
from ctrflow.config.model import ARCHITECTURES
from ctrflow.config.schema import Config
from ctrflow.config.tuning import RATE, SHAPE, Choices, Dimension
from ctrflow.data.sources.urls import without_secrets
from ctrflow.errors import InputError
from ctrflow.training.resolving import resolve_config


@dataclass(frozen=True)
class Pipeline:
    written: Config
    path: Path

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "Pipeline":
        return cls(load_config(Path(path)), Path(path).absolute())

    @property
    def name(self) -> str:
        return self.written.name

    @property
    def base(self) -> Path:
        """The folder that its paths count from."""
        return self.path.parent

    @cached_property
    def config(self) -> Config:
        return resolve_config(self.written, self.base)

    def score_paths(self, data: str | None, output: str | None) -> tuple[str, str]:
        """Those that are given, or else the config's."""
        data, output = data or self.written.score.path, output or self.written.score.output
        if not (data and output):
            raise InputError(
                "Name the data and the output, or set score.path and score.output in the config."
            )
        if not output.endswith(".parquet"):
            raise InputError(
                f"Scores are written as Parquet, so {without_secrets(output)} would be misnamed."
            )
        return data, output

    def search_space(self) -> dict[str, Dimension]:
        """Raises if the config would not take a value in it."""
        model = self.written.model
        space = self.written.tune.space or RATE | ({} if model.type not in ARCHITECTURES else SHAPE)
        for key, dimension in space.items():
            for value in dimension.values or (dimension.low, dimension.high):
                self.tuned({key: value})
        return space

    def tuned(self, choices: Choices) -> Config:
        """With a search's values in place of its own."""
        if not choices:
            return self.config
        sections = {}
        for name in ("model", "train"):
            section = getattr(self.written, name)
            fields = {key: getattr(section, key) for key in section.model_fields_set}
            for key, value in choices.items():
                if key.startswith("model.options.") and name == "model":
                    option = key.removeprefix("model.options.")
                    fields["options"] = (fields.get("options") or {}) | {option: value}
                elif key.startswith(f"{name}."):
                    fields[key.removeprefix(f"{name}.")] = value
            try:
                sections[name] = type(section).model_validate(fields)
                if name == "model":
                    sections[name].check_options()
            except ValidationError as error:
                raise InputError(f"{self.path}: tune.space: {explain(error, name)}") from None
            except ValueError as error:
                raise InputError(f"{self.path}: tune.space: {error}.") from None
        return resolve_config(self.written.model_copy(update=sections), self.base)


# By a command that has checked it, so that its flow does not warn of it and import its code again.
opened: ContextVar[Pipeline | None] = ContextVar("opened", default=None)
