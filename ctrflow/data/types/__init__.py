"""The types of columns. Each has a file with its checks, hash, profile, drift signals and wire type.

To add a type, subclass `base.ColumnType`, and give its role a line in TYPES.
"""

from ctrflow.data.types.bag import BagType
from ctrflow.data.types.base import ColumnType
from ctrflow.data.types.id import IdType
from ctrflow.data.types.label import LabelType
from ctrflow.data.types.number import NumberType
from ctrflow.data.types.time import TimeType
from ctrflow.data.types.vector import VectorType
from ctrflow.data.types.weight import WeightType
from ctrflow.data.values.columns import Column, Role

TYPES: dict[Role, ColumnType] = {
    "dense": NumberType(),
    "vector": VectorType(),
    "categorical": IdType(),
    "multi_hot": BagType(),
    "calendar": TimeType(),
    # The remaining roles are not features.
    "label": LabelType(),
    "weight": WeightType(),
    "time": TimeType(),
    "group": IdType(),
}


def type_of(column: Column) -> ColumnType:
    """Returns the type that reads and describes this column."""
    return TYPES[column.role]
