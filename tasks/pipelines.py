"""The pipeline that a flow works on: a config, together with the path of its file."""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path

from pydantic import ValidationError

from ctrflow.config.loading import explain, load_config
from ctrflow.config.location import Location
from ctrflow.config.model import ARCHITECTURES
from ctrflow.config.schema import Config
from ctrflow.config.tuning import RATE, SHAPE, Choices, Dimension
from ctrflow.data.sources.urls import without_secrets
from ctrflow.errors import InputError
from ctrflow.training.resolving import resolve_config


@dataclass(frozen=True)
class Pipeline:
    """A config file that is open for one run."""

    written: Config  # as the user wrote it; `config` is the resolved form
    path: Path  # the config file's absolute path

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "Pipeline":
        """Reads and checks a config file, without opening the data or any file that the config names."""
        return cls(load_config(Path(path)), Path(path).absolute())

    @property
    def name(self) -> str:
        """The name of the registered model."""
        return self.written.name

    @property
    def base(self) -> Path:
        """The folder that the config's paths are relative to."""
        return self.path.parent

    @cached_property
    def config(self) -> Config:
        """The resolved config, as the stages take it. The first use may read data and import user code."""
        return resolve_config(self.written, self.base)

    def score_paths(self, data: str | None, output: str | None) -> tuple[Location, str]:
        """Returns the score flow's input and output: the paths that are given, or else the config's."""
        rows = self.written.score.at_path(data) if data else self.written.score
        if not ((rows.path or rows.iceberg or rows.sql) and (output := output or rows.output)):
            raise InputError(
                "Name the data and the output, or set score.path and score.output in the config."
            )
        if not output.endswith(".parquet"):
            raise InputError(
                f"Scores are written as Parquet, so {without_secrets(output)} would be misnamed."
            )
        return rows, output

    def search_space(self) -> dict[str, Dimension]:
        """Returns the config's search space, or the default. An invalid value raises an InputError."""
        model = self.written.model
        space = self.written.tune.space or RATE | ({} if model.type not in ARCHITECTURES else SHAPE)
        for key, dimension in space.items():
            for value in dimension.values or (dimension.low, dimension.high):
                self.tuned({key: value})
        return space

    def tuned(self, choices: Choices) -> Config:
        """Returns the resolved config, with a search's choices in place of the values that were written."""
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


# The pipeline that the running command has already opened. The flow reuses it, so that the config's warnings
# are not repeated and the user's code is not imported twice.
opened: ContextVar[Pipeline | None] = ContextVar("opened", default=None)
