"""The Open Inference Protocol's gRPC messages, with the parts of Triton's extensions that clients rely on.

They live in a pool of their own: generated code would clash with `tritonclient`'s in a user's process.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PACKAGE = "inference"
SERVICE = f"{PACKAGE}.GRPCInferenceService"

# Each field is "name type number". A type that ends in * is repeated; a map is its list of entries.
_MESSAGES = {
    "Empty": "",
    "Flag": "flag bool 1",
    "Model": "name string 1, version string 2",
    "ServerMetadata": "name string 1, version string 2, extensions string* 3",
    "TensorMetadata": "name string 1, datatype string 2, shape int64* 3",
    "ModelMetadata": "name string 1, versions string* 2, platform string 3, inputs TensorMetadata* 4, "
    "outputs TensorMetadata* 5",
    "Parameter": "bool_param bool 1, int64_param int64 2, string_param string 3, double_param double 4, "
    "uint64_param uint64 5",
    "Entry": "key string 1, value Parameter 2",
    "Contents": "bool_contents bool* 1, int_contents int32* 2, int64_contents int64* 3, "
    "uint_contents uint32* 4, uint64_contents uint64* 5, fp32_contents float* 6, fp64_contents double* 7, "
    "bytes_contents bytes* 8",
    "Tensor": "name string 1, datatype string 2, shape int64* 3, parameters Entry* 4, contents Contents 5",
    "RequestedOutput": "name string 1, parameters Entry* 2",
    "InferRequest": "model_name string 1, model_version string 2, id string 3, parameters Entry* 4, "
    "inputs Tensor* 5, outputs RequestedOutput* 6, raw_input_contents bytes* 7",
    "InferAddress": "model_name string 1, model_version string 2, id string 3",  # read before the queue
    # Not repeated, so the parser merges all inputs into one. That is far quicker than asking each of them.
    "MergedInputs": "inputs HasContents 5",
    "HasContents": "contents Empty 5",
    "InferResponse": "model_name string 1, model_version string 2, id string 3, outputs Tensor* 5, "
    "raw_output_contents bytes* 6",
    "StreamResponse": "error_message string 1, infer_response InferResponse 2",
    "InputConfig": "name string 1, data_type int32 2, dims int64* 4",
    "OutputConfig": "name string 1, data_type int32 2, dims int64* 3",
    "ModelConfig": "name string 1, platform string 2, max_batch_size int32 4, input InputConfig* 5, "
    "output OutputConfig* 6",
    "ConfigResponse": "config ModelConfig 1",
    "IndexEntry": "name string 1, version string 2, state string 3",
    "Index": "models IndexEntry* 1",
}
DATA_TYPES = {"TYPE_FP32": 11, "TYPE_FP64": 12, "TYPE_STRING": 13}


def _build() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="ctrflow.proto", package=PACKAGE, syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, kind, number in map(str.split, filter(None, fields.split(","))):
            label = kinds.LABEL_REPEATED if kind.endswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if (kind := kind.rstrip("*")) in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{PACKAGE}.{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
            if name == "Parameter":
                field.oneof_index = 0
        if name == "Parameter":
            message.oneof_decl.add(name="choice")
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{PACKAGE}.{name}"))
        for name in _MESSAGES
    }


MESSAGES = _build()
