"""The keys of the config's `model` section that go with `type: hugectr`."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from ctrflow.config.model import ModelOptions
from ctrflow.config.values import Text

# The columns of each sparse input, by the input's name. A nested list holds the columns of one slot.
SparseInputs = dict[Text, tuple[Text | tuple[Text, ...], ...]]


class HugeCTROptions(ModelOptions):
    """These keys go with a [HugeCTR model file](migrating.md#hugectr-model-files), which sets the layers."""

    file: Text | None = None
    """The path of the JSON model file, relative to the config. It is required."""
    inputs: SparseInputs = Field(default_factory=dict)
    """The [columns](migrating.md#columns) that feed each sparse input of the file, by the input's name. A
    nested list puts several columns in one slot. Inputs that are left out take the columns in order.
    """

    @field_validator("inputs", mode="before")
    @classmethod
    def _lists_of_columns(cls, inputs: Any) -> Any:
        def is_list(value: Any, depth: int) -> bool:
            return (
                isinstance(value, list | tuple)
                and len(value) > 0
                and all(type(item) in (str, int) or (depth and is_list(item, depth - 1)) for item in value)
            )

        if not (isinstance(inputs, dict) and all(is_list(columns, 1) for columns in inputs.values())):
            raise ValueError("give each sparse input a list of columns, such as {data1: [a, b, [c, d]]}")
        return inputs

    @model_validator(mode="after")
    def _has_a_file(self) -> Self:
        if not self.file:
            raise ValueError("type hugectr needs file, the path of a JSON model file")
        return self
