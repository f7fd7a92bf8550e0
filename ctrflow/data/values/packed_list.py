"""A column's values that are kept as MessagePack, which the encoder of requests reads directly."""

from typing import Any

import msgpack


class PackedList:
    """A list of `length` values, held as the MessagePack bytes `data`."""

    def __init__(self, data: bytes, length: int) -> None:
        self.data, self._length = data, length

    def __len__(self) -> int:
        return self._length

    def tolist(self) -> list[Any]:
        """Returns the values, unpacked."""
        return list(msgpack.unpackb(self.data))
