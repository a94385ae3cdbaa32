"""The protocol's gRPC messages, as far as they are used. Their pool is apart from any client library's."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from gpuflow.serve.model import DATATYPES

_TENSOR = "name:string=1 datatype:string=2 shape:int64*=3"
_NAMED = "name:string=1 version:string=2"
_INFER = "model_name:string=1 model_version:string=2 id:string=3 parameters:Entry*=4"
#: Each field is NAME:TYPE=NUMBER, with a star if it is repeated. On the wire, a map is repeated entries.
_MESSAGES = {
    "Empty": "",
    "Named": _NAMED,
    "Flag": "is_set:bool=1",
    "Health": "status:int32=1",
    "About": f"{_NAMED} extensions:string*=3",
    "Metadata": "name:string=1 versions:string*=2 platform:string=3 inputs:Tensor*=4 outputs:Tensor*=5",
    "Parameter": "flag:bool=1 signed:int64=2 text:string=3 real:double=4 unsigned:uint64=5",
    "Entry": "key:string=1 value:Parameter=2",
    "Contents": "bool:bool*=1 int32:int32*=2 int64:int64*=3 uint32:uint32*=4 uint64:uint64*=5 "
    "float32:float*=6 float64:double*=7 bytes:bytes*=8",
    "Tensor": f"{_TENSOR} parameters:Entry*=4 contents:Contents=5",
    "Wanted": "name:string=1 parameters:Entry*=2",
    "Request": f"{_INFER} inputs:Tensor*=5 outputs:Wanted*=6 raw:bytes*=7",
    "Reply": f"{_INFER} outputs:Tensor*=5 raw:bytes*=6",
    "Streamed": "error:string=1 reply:Reply=2",
    "Input": "name:string=1 data_type:DataType=2 dims:int64*=4 optional:bool=8",
    "Output": "name:string=1 data_type:DataType=2 dims:int64*=3",
    "Batching": "preferred_batch_size:int32*=1",
    "Config": "name:string=1 platform:string=2 max_batch_size:int32=4 input:Input*=5 output:Output*=6 "
    "dynamic_batching:Batching=11 backend:string=17",
    "Configured": "config:Config=1",
    "Duration": "count:uint64=1 ns:uint64=2",
    "Durations": "success:Duration=1 fail:Duration=2 queue:Duration=3 compute_input:Duration=4 "
    "compute_infer:Duration=5 compute_output:Duration=6 cache_hit:Duration=7 cache_miss:Duration=8",
    "ModelStatistics": f"{_NAMED} inference_count:uint64=4 execution_count:uint64=5 "
    "inference_stats:Durations=6",
    "Statistics": "model_stats:ModelStatistics*=1",
    "Listed": f"{_NAMED} state:string=3",
    "Index": "models:Listed*=1",
}
_DATA_TYPES = ("INVALID", *(it for it in DATATYPES if it != "BF16"), "STRING", "BF16")


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="gpuflow.proto", syntax="proto3")
    values = [{"name": f"TYPE_{name}", "number": number} for number, name in enumerate(_DATA_TYPES)]
    file.enum_type.add(name="DataType", value=values)
    for title, fields in _MESSAGES.items():
        message = file.message_type.add(name=title)
        for text in fields.split():
            name, kind, number = text.replace("=", ":").replace("*", "").split(":")
            own = {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type_name": f".{kind}"}
            label = "LABEL_REPEATED" if "*" in text else "LABEL_OPTIONAL"
            message.field.add(name=name, number=int(number), label=label, **own)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


CLASSES = _classes()
