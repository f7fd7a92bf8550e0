"""The gRPC message classes, loaded from `inference.binpb`, which protoc compiles from `inference.proto`.

A descriptor set is used in place of generated code for two reasons. Generated code refuses any protobuf
release older than the protoc that wrote it. It also registers package `inference` in the process's default
pool, where tritonclient's messages have the same names.
"""

from importlib.resources import files
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessages

from ctrflow.errors import InputError

SERVICE = "inference.GRPCInferenceService"

DESCRIPTOR_SET = FileDescriptorSet.FromString((files(__package__) / "inference.binpb").read_bytes())
# The classes by their names in the .proto file. GetMessages puts them into a new, private pool.
MESSAGES: dict[str, Any] = {
    message.DESCRIPTOR.name: message for message in GetMessages(DESCRIPTOR_SET.file).values()
}


def parse(message: str, data: bytes) -> Any:
    """Parse `data` as the message of that name. Bytes that do not parse are the client's error."""
    try:
        return MESSAGES[message].FromString(data)
    except DecodeError:
        raise InputError("The message is not the protocol buffer that this method takes.") from None
