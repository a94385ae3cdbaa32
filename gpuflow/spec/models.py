"""The pipeline format. These models check its form; expressions are evaluated later, top to bottom."""

from __future__ import annotations

import ast
import inspect
import itertools
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    GetJsonSchemaHandler,
    PlainValidator,
    Tag,
)
from pydantic.json_schema import WithJsonSchema

from gpuflow import syntax
from gpuflow.errors import did_you_mean
from gpuflow.ports import Edge, Filter, FitMode

T = TypeVar("T")
KINDS = ("allocate", "copy", "compute", "kernel", "infer", "call", "use", "for", "repeat", "if")


def _expression(value: Any) -> Any:
    if not isinstance(value, int | float | str):
        raise ValueError("a number or an expression is needed")
    return value


def param_value(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return _expression(value)
    if not all(isinstance(item, int | float | str | list | tuple) for item in value):
        raise ValueError("a list holds numbers, text, or lists of them")
    return tuple(map(param_value, value))


def _text(value: Any) -> str:
    if isinstance(value, dict) and len(value) == 1 and None in value.values():
        raise ValueError(f'text that starts with {{ needs quotes: "{{{next(iter(value))}}}"')
    if not isinstance(value, str) or not value.strip():
        raise ValueError("text is needed" + ("; put it in quotes" if isinstance(value, int | float) else ""))
    return value


def _names(value: Any) -> Any:
    return value if value is None else list(map(_text, value)) if isinstance(value, list) else _text(value)


def _symbol_source(value: Any) -> str:
    if isinstance(value, int | float | list):
        raise ValueError("a symbol is filled from a buffer; allocate one with this as its 'init'")
    return _text(value)


def _argument(value: Any) -> Any:
    if isinstance(value, dict) and not any(
        key == "texture" or did_you_mean(key, ["texture"]) for key in value
    ):
        if len(value) == 1 and None in value.values():
            _text(value)
        raise ValueError("a struct is a list of its members in order, and a texture is {texture: BUF}")
    return value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _pair(value: Any) -> Any:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError("pairs of buffers are needed, as in [[u, v]]")
    return value


def _input_name(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("the name of the input that has the 'window' is needed")
    return value


def _version(value: Any) -> int:
    if value not in (1, "1") or value is True:
        raise ValueError("this gpuflow reads version 1; a later version needs a later gpuflow")
    return 1


def _by_form(**tags: str) -> Callable[[Any], str]:
    """Picks a union's member by the first key that a mapping has, so that errors are of that member alone."""

    def pick(value: Any) -> str:
        if not isinstance(value, dict):
            return "<plain>"
        return next((tag for key, tag in tags.items() if key in value), next(iter(tags.values())))

    return pick


_SCALAR_SCHEMA = {"type": ["number", "boolean", "string"]}
Expression: TypeAlias = Annotated[Any, PlainValidator(_expression), WithJsonSchema(_SCALAR_SCHEMA)]
Param: TypeAlias = Annotated[
    Any, PlainValidator(param_value), WithJsonSchema({"type": ["number", "boolean", "string", "array"]})
]
Text: TypeAlias = Annotated[str, PlainValidator(_text), WithJsonSchema({"type": "string"})]
SymbolSource: TypeAlias = Annotated[str, PlainValidator(_symbol_source), WithJsonSchema({"type": "string"})]
Texts: TypeAlias = Annotated[list[Text], BeforeValidator(_listed, json_schema_input_type=list[Text] | Text)]
Expressions: TypeAlias = Annotated[
    list[Expression], BeforeValidator(_listed, json_schema_input_type=list[Expression] | Expression)
]
Nested: TypeAlias = Annotated[Any, WithJsonSchema({"type": ["number", "boolean", "string", "array", "null"]})]
Plain: TypeAlias = Annotated[T, Tag("<plain>")]
Mapped: TypeAlias = Annotated[T, Tag("<mapping>")]
_EITHER = Discriminator(_by_form(any="<mapping>"))


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """With the text below each field. pydantic can read that too, but would at every start."""
        schema: dict[str, Any] = handler.resolve_ref_schema(handler(core))
        for owner in reversed(cls.__mro__[: cls.__mro__.index(Model)]):
            body = syntax.module(inspect.getsource(owner)).body[0].body  # type: ignore[attr-defined]
            for pair in itertools.pairwise(body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(
                        value=ast.Constant(value=str(text))
                    ):
                        key = cls.model_fields[name].alias or name
                        schema["properties"][key]["description"] = inspect.cleandoc(text)
        return schema


class Node(Model):
    after: Texts = []
    """Earlier nodes that must finish first, beyond what reads and writes imply."""
    stream: Annotated[Text | None, BeforeValidator(lambda v: str(v) if type(v) is int else v, Text | int)] = (
        None
    )
    """Nodes with one label share a stream."""
    when: Expression = True
    """The node is left out when this is false."""
    across_samples: bool = False
    """Under batch, it is meant to let the values of one sample reach the results of another."""
    description: str = ""


class FileData(Model):
    file: Text


class RandomData(Model):
    random: Literal["uniform", "normal"]
    seed: Expression = None
    """By default one made from the buffer's name."""
    low: Expression = None
    """The least value of uniform data."""
    high: Expression = None
    """Uniform data stays below this."""


class TextData(Model):
    text: str
    """For an input with a tokenizer."""


Init: TypeAlias = Annotated[
    Plain[Nested]
    | Annotated[FileData, Tag("<file>")]
    | Annotated[RandomData, Tag("<random>")]
    | Annotated[TextData, Tag("<text>")],
    Discriminator(_by_form(random="<random>", file="<file>", text="<text>")),
]


class Tokenizer(Model):
    file: Text
    """A tokenizer.json; or a model's repository or folder, for the tokenizer that transformers gives it."""
    mask: Text | None = None
    """A buffer like this one that receives 1 for each token, and 0 for the padding."""
    types: Text | None = None
    """A buffer like this one that receives each token's type, which tells the texts of a pair apart."""
    truncate: Expression = False
    """A longer text is cut, and counted. Otherwise it fails its item."""
    pair: Expression | None = None
    """If true, a single text fails its item; if false, a pair does."""
    prefix: str = ""
    """Is put before each text, or before the first of a pair."""
    lowercase: Expression = False


class Fit(Model):
    mode: FitMode
    size: Text | None = None
    """An int32 buffer that receives the original height and width."""
    fill: Expression = None
    """The value of a letterbox's border; 0 by default."""
    filter: Filter = "bilinear"
    """As in Pillow."""
    shortest: Expression = None
    """For crop: the shorter side is scaled to this, and the centre is cut out on whole pixels."""


class Window(Model):
    margin: Expressions = Field(default=[0], min_length=1)
    """For each axis that is cut, from the first on: how much of its neighbours a piece has on both sides."""
    edge: Edge = "zeros"
    """What lies outside the file, as in numpy.pad."""


class Allocate(Node):
    """Names a buffer, or a view of one."""

    allocate: Text
    shape: Expressions | None = None
    dtype: Text | None = None
    like: Text | None = None
    """A buffer whose shape and dtype this one takes, unless they are given."""
    memory: Text | None = Field(None, examples=["device", "pinned", "mapped", "managed", "host"])
    """device (the default), pinned, mapped (zero-copy), managed or host (pageable)."""
    init: Init = None
    """Makes the buffer state, or gives an input its default data."""
    view: Text | None = None
    """A contiguous region that this buffer is another name for."""
    pad_to: Expressions | None = None
    """Rounds the storage up, axis by axis."""
    count: Text | None = None
    """An int32 scalar with the used length of the leading axis; under batch, one for each sample."""
    fit: Annotated[Plain[FitMode | None] | Mapped[Fit], _EITHER] = None
    """How images of other sizes are made to fit this input."""
    sample_rate: Expression = None
    """Samples a second. An input's files are resampled to it, and an output's are written with it."""
    window: Annotated[Plain[bool] | Mapped[Window], _EITHER] = False
    """Each file of this input is cut into pieces of the buffer's size. true cuts the first axis."""
    join: Annotated[Text | None, BeforeValidator(_input_name)] = None
    """An input with a window. This output holds a piece without its margins, and a file's become one."""
    position: Text | None = None
    """An int64 buffer that gets the item's place in its file: a frame, page or row, or a piece's start."""
    size: Text | None = None
    """An int32 buffer with a height and a width. Only that corner of this output is given."""
    names: Annotated[Any, PlainValidator(_names), WithJsonSchema({"type": ["string", "array"]})] = None
    """A list of names, or a file of them, which JSON lines show in place of this buffer's numbers."""
    tokenizer: Annotated[Plain[Text | None] | Mapped[Tokenizer], _EITHER] = None
    """An input then takes text, and an output gives it."""


class CopyOptions(Model):
    src_access_order: Literal["stream", "during_api_call", "any"] = "stream"
    src_location_hint: Literal["host", "device"] | None = None
    dst_location_hint: Literal["host", "device"] | None = None
    overlap_mode: Literal["default", "prefer_overlap_with_compute"] = "default"


class CopyItem(Model):
    source: Text = Field(alias="from")
    to: Text
    options: CopyOptions = CopyOptions()


class Copy(Node):
    """Copies a region, fills one, or copies a batch of regions."""

    name: Text = Field(alias="copy")
    source: Text | None = Field(None, alias="from")
    to: Text | None = None
    fill: Expression = None
    items: list[CopyItem] | None = None
    options: CopyOptions = CopyOptions()


class Compute(Node):
    """NumPy statements, which are compiled to fused kernels."""

    compute: Text
    do: Text
    """One assignment a line."""


class Texture(Model):
    texture: Text
    filter: Literal["point", "linear"] = "point"
    address: Literal["clamp", "wrap", "mirror", "border"] = "clamp"
    normalized: bool = False
    """Coordinates run from 0 to 1."""
    channels: Literal[1, 2, 4] = 1
    """With 2 or 4, the buffer's last axis holds the channels of a texel."""
    read: Literal["element", "normalized_float"] = "element"
    """normalized_float reads 8-bit and 16-bit integers as floats between 0 (or -1) and 1."""


class Tune(Model):
    block: list[Expressions] = []
    defines: dict[Text, list[Expression]] = {}


class Kernel(Node):
    """Launches a CUDA C++ kernel."""

    kernel: Text
    source: Text | None = None
    code: Text | None = None
    function: Text | None = None
    """The node's name by default."""
    threads: Expressions | None = None
    """Threads in all, x first; rounded up to whole blocks."""
    grid: Expressions | None = None
    """Blocks, x first."""
    block: Expressions | None = None
    shared: Expression = 0
    """Dynamic shared memory in bytes."""
    cooperative: Expression = False
    """All blocks are resident at once, so that the grid can synchronise."""
    cluster: Expressions | None = None
    """Blocks in a cluster, x first."""
    args: list[Annotated[Plain[Nested] | Mapped[Texture], _EITHER, BeforeValidator(_argument)]] = []
    symbols: dict[Text, SymbolSource] = {}
    """__constant__ or __device__ variables, and the regions that fill them before the launch."""
    compiler: Literal["auto", "nvrtc", "nvcc"] = "auto"
    defines: dict[Text, Expression | None] = {}
    include: Texts = []
    options: Texts = []
    reads: Texts = []
    writes: Texts = []
    tune: Tune | None = None
    """Candidates for `gpuflow tune`."""


Bindings: TypeAlias = Annotated[Plain[Texts] | Mapped[dict[Text, Text]], _EITHER]


class Infer(Node):
    """Runs a model."""

    infer: Text
    model: Text
    """hf://OWNER/REPO, a folder from save_pretrained, "net.py:build", or an .onnx, .engine or .pt2 file."""
    engine: Text = Field("auto", examples=["auto", "tensorrt", "onnxruntime", "torch"])
    inputs: Bindings
    """Model tensor: region. A list binds by position."""
    outputs: Bindings
    """As inputs. A name that is not a buffer yet creates one."""
    buckets: Expressions | None = None
    """The lengths that an input such as "x[:found]" is rounded up to, for a model with independent rows."""
    writes: Texts = []
    """The inputs that a PyTorch model may change in place."""
    options: dict[str, Any] = {}


class Call(Node):
    """Calls a Python function that writes its results in place."""

    call: Text
    function: Text
    """file.py:name or package.module:name."""
    arrays: Literal["numpy", "cupy", "torch"] = "numpy"
    args: list[Nested] = []
    writes: Texts = []
    capture: Expression = False
    """The function only queues GPU work, the same each time."""


class Use(Node):
    """Inlines another pipeline."""

    use: Text
    pipeline: Text
    params: dict[Text, Param] = {}
    inputs: Bindings = []
    """Its input: region. A list binds by position."""
    outputs: Bindings = []
    """As inputs. A name that is not a buffer yet creates one."""


class Block(Node):
    let: dict[Text, Param] = {}
    """Names for expressions, which the nodes inside can use."""
    nodes: list[AnyNode]

    @property
    def bodies(self) -> dict[str, list[AnyNode]]:
        """By their keys."""
        return {"nodes": self.nodes}


class For(Block):
    """Repeats its nodes once for each value; unrolled."""

    variables: dict[Text, Nested] = Field(alias="for", min_length=1)


class Repeat(Block):
    """Runs its nodes up to this many times for each item; not unrolled."""

    repeat: Expression
    while_: Expression | None = Field(None, alias="while")
    """A condition that is tested before each pass, and after the last."""
    until: Expression | None = None
    """A condition that ends the loop after the first pass that leaves it true."""
    index: Text | None = None
    """Creates an int32 scalar with the number of passes so far."""
    swap: list[Annotated[list[Text], BeforeValidator(_pair)]] = []
    """Pairs of buffers that exchange their contents after each pass, with no copy."""
    settles: bool = False
    """Under batch: further passes do not change the results of a sample that has met the condition."""
    exhausted: Literal["error", "notice", "ok"] | None = None
    """What happens if the condition never ends the loop. By default notice with while, and otherwise ok."""


class If(Block):
    """Runs its nodes for the items that make a condition true."""

    condition: Expression = Field(alias="if")
    otherwise: list[AnyNode] = Field([], alias="else")

    @property
    def bodies(self) -> dict[str, list[AnyNode]]:
        return {"nodes": self.nodes, "else": self.otherwise}


def _one_kind(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError("a node is a mapping such as {allocate: x, shape: [4], dtype: float32}")
    found = [kind for kind in KINDS if kind in value]
    if len(found) > 1:
        remedy = "put the node under the 'nodes' of an 'if'" if "if" in found else "start each node with '- '"
        raise ValueError(f"a node has one kind, but this has {' and '.join(found)}; {remedy}")
    if not found:
        if "else" in value:
            raise ValueError("'else' is a key of the 'if' above it; remove its '- '")
        if "while" in value:
            raise ValueError("'while' is a key of 'repeat', which gives the most passes; add 'repeat: 1000'")
        near = next((hint for key in value if (hint := did_you_mean(key, KINDS))), "")
        raise ValueError(f"a node needs one of the keys {', '.join(KINDS)}{near}")
    return value


AnyNode: TypeAlias = Annotated[
    Annotated[Allocate, Tag("<allocate>")]
    | Annotated[Copy, Tag("<copy>")]
    | Annotated[Compute, Tag("<compute>")]
    | Annotated[Kernel, Tag("<kernel>")]
    | Annotated[Infer, Tag("<infer>")]
    | Annotated[Call, Tag("<call>")]
    | Annotated[Use, Tag("<use>")]
    | Annotated[If, Tag("<if>")]
    | Annotated[For, Tag("<for>")]
    | Annotated[Repeat, Tag("<repeat>")],
    Discriminator(_by_form(**{kind: f"<{kind}>" for kind in KINDS})),
    BeforeValidator(_one_kind),
]


class Derived(Model):
    expr: Expression


class Buckets(Model):
    buckets: Expressions
    """Rising whole numbers. Each is compiled, and an item takes the smallest that holds it."""


class Batch(Model):
    count: Text
    """An int32 scalar that receives the number of real samples."""


class Expectation(Model):
    reference: Annotated[Plain[Text | None] | Mapped[FileData], _EITHER] = None
    """file.py:name of a function that returns the expected array."""
    file: Text | None = None
    rtol: Expression = None
    atol: Expression = None
    compare: Text | None = None
    """file.py:name of a function of (got, expected), in place of the tolerances."""


class Spec(Model):
    """A gpuflow pipeline. The result is that of running the nodes top to bottom, once for each item."""

    model_config = ConfigDict(title="gpuflow pipeline", json_schema_extra={"patternProperties": {"^x-": {}}})

    version: Annotated[int, PlainValidator(_version), WithJsonSchema({"const": 1})]
    name: Annotated[str, BeforeValidator(lambda v: str(v) if type(v) is int else v)] = ""
    description: str = ""
    params: dict[
        Text,
        Annotated[
            Plain[Param] | Annotated[Derived, Tag("<expr>")] | Annotated[Buckets, Tag("<buckets>")],
            Discriminator(_by_form(expr="<expr>", buckets="<buckets>")),
        ],
    ] = {}
    require: Expressions = []
    """The pipeline is refused when one of these is false."""
    inputs: Texts = []
    """Buffers that are refilled for each item."""
    outputs: Texts = []
    """Buffers that are read after each item."""
    final: Texts = []
    """State that is read once, after the last item."""
    batch: Annotated[Plain[bool] | Mapped[Batch], _EITHER] = False
    """The leading axis of every input and output is a batch of samples."""
    seed: Expression = 0
    """Another seed gives other random numbers in 'compute'."""
    setup: list[AnyNode] = []
    """Run once, before any item. What they create is state."""
    nodes: list[AnyNode]
    expect: dict[Text, Expectation] = {}
