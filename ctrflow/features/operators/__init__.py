"""The feature operators.

Each has one file, with its stored settings and the way it is applied to an array.
"""

from typing import Annotated

from pydantic import Field

from ctrflow.features.operators.buckets import Buckets
from ctrflow.features.operators.calendar import Calendar
from ctrflow.features.operators.codes import Codes
from ctrflow.features.operators.count import Count
from ctrflow.features.operators.hashing import Hashing
from ctrflow.features.operators.target import Target
from ctrflow.features.operators.vocabulary import Vocabulary

# A coder turns a checked value into an id, which is a row of an embedding table.
AnyCoder = Annotated[Vocabulary | Hashing | Codes | Buckets | Calendar, Field(discriminator="kind")]
# A statistic turns an id into a number that is learnt from the training rows with that id.
AnyStatistic = Annotated[Count | Target, Field(discriminator="kind")]
