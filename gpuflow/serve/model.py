"""A pipeline as the Open Inference Protocol shows it. Workers know no more of it than this."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from gpuflow.errors import suggest
from gpuflow.ports import Port, is_fitted, is_image_shape
from gpuflow.serve.settings import bad, shown
from gpuflow.tensor import DTYPES, DType

BYTES, VERSION, PLATFORM = "BYTES", "1", "gpuflow"
DATATYPES: dict[str, DType] = {
    "BOOL": DTYPES["bool"],
    **{
        f"{kind}{bits}": DTYPES[f"{kind.lower()}{bits}"]
        for kind in ("UINT", "INT")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": DTYPES[f"float{bits}"] for bits in (16, 32, 64)},
    "BF16": DTYPES["bfloat16"],
}
_NAMES = {dtype: name for name, dtype in DATATYPES.items()} | {DTYPES["complex128"]: "FP64"}
#: After the name of an output that varies, for the output that has each sample's own shape.
SHAPE_SUFFIX = ".shape"
#: What a sample costs beside its results, in Python's objects.
_SAMPLE_BYTES = 256


def datatype_of(dtype: DType) -> str:
    """The protocol has no 8-bit floats, and no complex numbers: those get a last axis of two."""
    return _NAMES.get(dtype, "FP32")


def is_for_files(port: Port) -> bool:
    is_photo = port.dtype.name == "uint8" and len(port.shape) == 3 and is_image_shape(port.shape)
    return bool(is_photo or is_fitted(port) or port.sample_rate)


class Form(NamedTuple):
    name: str
    datatype: str
    #: Of one sample, with -1 where it varies.
    dims: list[int]


@dataclass(frozen=True)
class Model:
    name: str
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    #: The inputs that may be left to their ``init``, beside one that is given.
    optional: frozenset[str]
    #: Empty without ``batch``.
    batch_sizes: tuple[int, ...]
    #: As `Settings.room`.
    room: int

    @cached_property
    def sample_bytes(self) -> int:
        return _SAMPLE_BYTES + sum(it.nbytes for it in self.outputs.values())

    @cached_property
    def most_samples(self) -> int:
        """In one request."""
        return max([1, *self.batch_sizes, min(self.room // self.sample_bytes, 1 << 30)])

    @cached_property
    def output_forms(self) -> dict[str, Form]:
        forms = {}
        for name, port in self.outputs.items():
            forms[name] = Form(name, BYTES, [1]) if port.tokenizer else _tensor_form(port)
            if self.batch_sizes and port.varies and not port.tokenizer:
                forms[name + SHAPE_SUFFIX] = Form(name + SHAPE_SUFFIX, "INT64", [len(forms[name].dims)])
        return forms

    @property
    def input_forms(self) -> list[Form]:
        return [
            Form(name, BYTES, [2 if port.tokenizer and port.tokenizer.pair else 1])
            if port.tokenizer or is_for_files(port)
            else _tensor_form(port)
            for name, port in self.inputs.items()
        ]

    def input(self, name: object) -> Port:
        if not (isinstance(name, str) and name in self.inputs):
            raise bad(f"'{self.name}' has no input {shown(name)}{_hint(name, self.inputs)}")
        return self.inputs[name]

    def require_inputs(self, given: Collection[str]) -> None:
        for name in self.inputs if len(given) < len(self.inputs) else ():
            if name not in given and not (given and name in self.optional):
                raise bad(f"the input '{name}' is missing")

    def require_outputs(self, wanted: Iterable[object], known: Collection[str]) -> None:
        for name in wanted:
            if not (isinstance(name, str) and name in known):
                raise bad(f"'{self.name}' has no output {shown(name)}{_hint(name, known)}")

    def metadata(self) -> dict[str, Any]:
        def tensors(forms: Iterable[Form]) -> list[dict[str, Any]]:
            lead = [-1] * bool(self.batch_sizes)
            return [{"name": it.name, "datatype": it.datatype, "shape": lead + it.dims} for it in forms]

        found = {"inputs": tensors(self.input_forms), "outputs": tensors(self.output_forms.values())}
        return {"name": self.name, "versions": [VERSION], "platform": PLATFORM, **found}

    def config(self) -> dict[str, Any]:
        """In Triton's terms."""

        def tensor(form: Form) -> dict[str, Any]:
            kind = "STRING" if form.datatype == BYTES else form.datatype
            return {"name": form.name, "data_type": f"TYPE_{kind}", "dims": form.dims}

        is_optional = self.optional if len(self.inputs) > 1 else ()
        return {
            "name": self.name,
            "platform": PLATFORM,
            "backend": PLATFORM,
            "max_batch_size": self.most_samples * bool(self.batch_sizes),
            "input": [tensor(it) | {"optional": it.name in is_optional} for it in self.input_forms],
            "output": list(map(tensor, self.output_forms.values())),
            **({"dynamic_batching": {"preferred_batch_size": self.batch_sizes}} if self.batch_sizes else {}),
        }


def _tensor_form(port: Port) -> Form:
    dims = [own[0] if len(set(own)) == 1 else -1 for own in zip(port.shape, *port.other_shapes, strict=True)]
    dims[: port.cut_axes] = [-1] * port.cut_axes
    return Form(port.name, datatype_of(port.dtype), dims + [2] * (port.dtype.kind == "c"))


def _hint(name: object, known: Iterable[str]) -> str:
    return suggest(name[:100] if isinstance(name, str) else "", known)
