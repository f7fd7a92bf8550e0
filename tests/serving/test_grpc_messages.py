"""The descriptor set against its .proto file, and against the messages of NVIDIA's client."""

import subprocess
import sys
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tritonclient.grpc import service_pb2

from ctrflow.serving.grpc import messages
from ctrflow.serving.grpc.messages import DESCRIPTOR_SET, MESSAGES, SERVICE


def test_the_descriptor_set_is_what_protoc_makes_of_the_proto_file(tmp_path):
    folder, made = Path(messages.__file__).parent, tmp_path / "inference.binpb"
    protoc = [sys.executable, "-m", "grpc_tools.protoc"]
    subprocess.run([*protoc, "-I", folder, "-o", made, "inference.proto"], check=True)
    assert FileDescriptorSet.FromString(made.read_bytes()) == DESCRIPTOR_SET, "See inference.proto's header."


def assert_is_part_of(ours, theirs):
    """Each field of our message, and of the messages within it, is the same in theirs."""
    assert ours.full_name == theirs.full_name
    for field in ours.fields:
        other = theirs.fields_by_name[field.name]
        for fact in ("number", "type", "is_repeated"):
            assert getattr(field, fact) == getattr(other, fact), (field.full_name, fact)
        if field.message_type:
            assert_is_part_of(field.message_type, other.message_type)
        for value in field.enum_type.values if field.enum_type else ():
            assert value.number == other.enum_type.values_by_name[value.name].number


def test_every_method_and_field_is_tritonclients_and_both_load_in_one_process():
    ours = MESSAGES["ModelInferRequest"].DESCRIPTOR.file.pool.FindServiceByName(SERVICE)
    theirs = service_pb2.DESCRIPTOR.pool.FindServiceByName(SERVICE)
    assert len(ours.methods) == 9 and ours is not theirs
    for method in ours.methods:
        other = theirs.methods_by_name[method.name]
        assert_is_part_of(method.input_type, other.input_type)
        assert_is_part_of(method.output_type, other.output_type)
