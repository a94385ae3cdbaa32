"""Ops and the program that holds them: all that a planner or a back end sees of a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

from gpuflow.engines.math.routines import Routine
from gpuflow.engines.protocol import Request
from gpuflow.errors import CheckError, Location, RunError, notice
from gpuflow.kernels.model import Kernel, Module, Variable
from gpuflow.ports import ITEM, Port
from gpuflow.tensor import Access, Array, Buffer, Region, Shape

Triple: TypeAlias = tuple[int, int, int]
#: The buffer in which kernels note a `Failure`. No pipeline can give a buffer this name.
FAILURES = "[failures]"


@dataclass(frozen=True)
class Target:
    """The GPU that a pipeline is compiled for. The default stands in where there is none."""

    arch: str = "sm_90"
    sm_count: int = 132


class Use(NamedTuple):
    region: Region
    access: Access


@dataclass(frozen=True, eq=False, kw_only=True)
class BaseOp:
    """What every op says of itself, so that few passes need to tell one kind from another."""

    kind: ClassVar[str]
    #: It runs a kernel, model or function of the user's, which may fail or touch what it should not.
    runs_user_code: ClassVar[bool] = False
    #: A library carries it out, and must be warmed up before a capture.
    has_runner: ClassVar[bool] = False
    #: A rough guess at what it costs besides moving its bytes.
    start_microseconds: ClassVar[float] = 2.0

    #: Unique in its program.
    name: str
    #: The node that it comes from; None for what gpuflow adds.
    node: str | None = None
    location: Location | None = None
    uses: tuple[Use, ...] = ()
    #: Names of earlier ops.
    after: tuple[str, ...] = ()
    stream: str | None = None
    #: It may mix the samples of a batch.
    across_samples: bool = False

    @property
    def bodies(self) -> tuple[tuple[Op, ...], ...]:
        """The lists of ops within it, each with a schedule of its own. ``uses`` covers them all."""
        return ()

    @property
    def passes(self) -> int:
        """The most times that a body runs."""
        return 1

    @property
    def called_in_order(self) -> bool:
        """Whether the host must start it after every such op above it, whatever data they share."""
        return any(op.called_in_order for body in self.bodies for op in body)

    @property
    def names(self) -> tuple[str, ...]:
        """The names by which ``after`` can mean it."""
        return (self.name, *(name for body in self.bodies for op in body for name in op.names))


class CopyOptions(NamedTuple):
    src_access_order: Literal["stream", "during_api_call", "any"] = "stream"
    src_location_hint: Literal["host", "device"] | None = None
    dst_location_hint: Literal["host", "device"] | None = None
    overlap_mode: Literal["default", "prefer_overlap_with_compute"] = "default"


class Pair(NamedTuple):
    source: Region
    destination: Region
    options: CopyOptions = CopyOptions()


@dataclass(frozen=True, eq=False, kw_only=True)
class Copy(BaseOp):
    """Copies that do not depend on each other."""

    kind = "copy"
    pairs: tuple[Pair, ...]
    #: The copies that were merged into this one.
    parts: tuple[Copy, ...] = ()
    #: The ``call`` node whose arguments it takes to the host or back.
    stages: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *(part.name for part in self.parts))


@dataclass(frozen=True, eq=False, kw_only=True)
class Fill(BaseOp):
    kind = "fill"
    destination: Region
    #: One element.
    value: bytes


class Packed(NamedTuple):
    """A kernel argument, but for the addresses that belong at some of its byte offsets."""

    data: bytes
    pointers: tuple[tuple[int, Region], ...] = ()
    #: Likewise, for the contents that scalar buffers have at the launch.
    scalars: tuple[tuple[int, Region], ...] = ()


class Sampler(NamedTuple):
    filter: Literal["point", "linear"]
    address: Literal["clamp", "wrap", "mirror", "border"]
    normalized: bool
    channels: Literal[1, 2, 4]
    read: Literal["element", "normalized_float"]

    def sizes(self, shape: Shape) -> Shape:
        """The texture's own axes, without that of its channels."""
        return shape[:-1] if self.channels > 1 else shape


class Sampled(NamedTuple):
    """A texture object over a region. ``fetched`` ones are read by integer index, with ``tex1Dfetch``."""

    region: Region
    settings: Sampler
    fetched: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Launch(BaseOp):
    kind = "kernel"
    runs_user_code = True
    module: Module
    kernel: Kernel
    grid: Triple
    block: Triple
    shared: int = 0
    arguments: tuple[Packed | Sampled, ...] = ()
    #: Copies into the module's variables, made just before the launch.
    symbols: tuple[Pair, ...] = ()
    cooperative: bool = False
    cluster: Triple | None = None
    #: Regions that count as written only because their pointer is not ``const``.
    assumed_written: tuple[Region, ...] = ()
    #: What ``gpuflow tune`` may try: blocks, and values for each macro.
    block_candidates: tuple[tuple[int, ...], ...] = ()
    define_candidates: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def scalars(self) -> list[tuple[int, int, Region]]:
        """The buffers that it takes by value, each with its argument's position and its offset in that."""
        packed = ((position, it) for position, it in enumerate(self.arguments) if isinstance(it, Packed))
        return [(position, *scalar) for position, argument in packed for scalar in argument.scalars]


@dataclass(frozen=True, eq=False, kw_only=True)
class Computed(BaseOp):
    """Work that comes from ``compute`` statements."""

    nodes: tuple[str, ...]
    #: How many of them were fused into it.
    statements: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Generated(Computed, Launch):
    kind = "compute"
    runs_user_code = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Library(Computed):
    kind = "compute"
    has_runner = True
    start_microseconds = 5.0
    routine: Routine
    #: Its operands, and then what it writes.
    arrays: tuple[Region, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Infer(BaseOp):
    kind = "infer"
    runs_user_code = has_runner = True
    start_microseconds = 300.0
    request: Request
    inputs: Mapping[str | int, Region]
    outputs: Mapping[str | int, Region]
    counts: Mapping[str | int, Region]
    #: For each input that the model sees at its real length, the int32 scalar that holds it.
    lengths: Mapping[str | int, Region] = field(default_factory=dict)
    #: The size of the model's files.
    weight_bytes: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Call(BaseOp):
    kind = "call"
    runs_user_code = has_runner = True
    start_microseconds = 20.0
    function: str
    folder: Path
    arrays: Literal["numpy", "cupy", "torch"]
    #: A ``Use`` for each array; anything else is passed as it is.
    arguments: tuple[Any, ...]
    capture: bool = False

    @property
    def called_in_order(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, kw_only=True)
class Control(BaseOp):
    """Decides what runs. Its ``uses`` include those of its bodies, so to other ops it is one op."""

    nested: tuple[tuple[Op, ...], ...] = ()

    @property
    def bodies(self) -> tuple[tuple[Op, ...], ...]:
        return self.nested


@dataclass(frozen=True, eq=False, kw_only=True)
class Repeat(Control):
    kind = "repeat"
    times: int
    #: Int32 scalars. A pass starts only if the first is not zero, and is the last if the second is not.
    while_: Region | None = None
    until: Region | None = None
    #: Buffers of one size, whose contents are exchanged after each pass.
    swaps: tuple[tuple[Buffer, Buffer], ...] = ()
    #: By its own word, no sample's results depend on how long the others keep it going.
    settles: bool = False

    @property
    def passes(self) -> int:
        return self.times


@dataclass(frozen=True, eq=False, kw_only=True)
class Branch(Control):
    kind = "if"
    #: An int32 scalar with the number of the body that runs. With any other number, none does.
    choice: Region
    #: What people call each body.
    cases: tuple[str, ...] = ("then", "else")


@dataclass(frozen=True, eq=False, kw_only=True)
class Transfer(BaseOp):
    """Moves an item's data between the caller's side and a contiguous region."""

    port: str
    region: Region
    #: Whether the caller's side is on the GPU too.
    on_device: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return ()


class Upload(Transfer):
    kind = "upload"


@dataclass(frozen=True, eq=False, kw_only=True)
class Download(Transfer):
    kind = "download"
    #: A height and a width, or one of each for every sample. Nothing outside that corner need be moved.
    corner: Region | None = None


#: A ``match`` over these ends in ``assert_never``, so that mypy names each place that a new op needs.
Op: TypeAlias = Copy | Fill | Launch | Library | Infer | Call | Repeat | Branch | Upload | Download
_Kind = TypeVar("_Kind", bound=BaseOp)


def node_of(op: BaseOp) -> str:
    """The copies that stage a call's arguments on the host count as the call."""
    return op.stages if isinstance(op, Copy) and op.stages else op.name


def flatten(ops: Iterable[Op]) -> Iterator[Op]:
    """Every op that does work itself, inside bodies too, in the order written."""
    for op in ops:
        for body in op.bodies:
            yield from flatten(body)
        if not op.bodies:
            yield op


@dataclass(frozen=True)
class Endpoint:
    """A buffer or view that data enters or leaves by."""

    #: As callers see it: under ``batch``, one sample.
    port: Port
    #: With the batch axis, without padding.
    region: Region
    #: With padding: always contiguous.
    storage: Region
    #: The names of the endpoints that hold its used length, and an image's original size.
    count: str | None = None
    size: str | None = None
    #: Those of a text's mask, and of its tokens' types.
    mask: str | None = None
    types: str | None = None
    #: That which holds the height and width that an output is cut to.
    corner: str | None = None

    @property
    def companions(self) -> list[str]:
        """What gpuflow sets beside an input."""
        return [name for name in (self.count, self.size, self.mask, self.types) if name]


@dataclass(frozen=True)
class Expectation:
    location: Location
    reference: str | None
    file: str | None
    compare: str | None
    rtol: float
    atol: float


class Failure(NamedTuple):
    """What a kernel may find wrong with an item. The number at fault precedes any ``after``."""

    before: str
    after: str
    location: Location
    #: Otherwise a loop has used up its passes. The item gets its results, and the user any message once.
    fatal: bool = True
    #: Where its flags start in `FAILURES`, if it has one for each sample of a batch. Else 0.
    samples_at: int = 0
    #: State may have been written before it; and state is not written after it, once it has failed.
    after_state: bool = False
    holds_back: bool = False

    def error(self, flag: int) -> RunError:
        error = CheckError(f"{self.before}{flag if self.after else ''}{self.after}", self.location)
        error.spoils_state = self.after_state
        return error


@dataclass(frozen=True)
class NodeInfo:
    kind: str
    location: Location
    after: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Program:
    """A pipeline with its params applied, for one target."""

    name: str
    folder: Path
    target: Target
    params: Mapping[str, Any]
    nodes: Mapping[str, NodeInfo]
    variables: Mapping[Buffer, tuple[Module, Variable]]
    #: The same, but a whole number that was written for a float is still whole.
    params_as_set: Mapping[str, Any] = field(default_factory=dict)
    ops: tuple[Op, ...] = ()
    #: Every buffer and view that the pipeline names.
    endpoints: Mapping[str, Endpoint] = field(default_factory=dict)
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    final: tuple[str, ...] = ()
    batch: int | None = None
    batch_count: str | None = None
    #: The state that an item changes and the next one may see.
    written_state: tuple[Buffer, ...] = ()
    expect: Mapping[str, Expectation] = field(default_factory=dict)
    #: Sources, headers, models and data that the pipeline is made of.
    files: tuple[Path, ...] = ()
    #: Those of them that only ``expect`` reads.
    reference_files: tuple[Path, ...] = ()
    #: What could not be checked without running.
    unchecked: tuple[str, ...] = ()
    #: For ``check``: what is allowed, but may not be what was meant.
    hints: tuple[str, ...] = ()
    #: What each node or statement touches, in the order written, with a loop as one pass.
    written: tuple[BaseOp, ...] = ()
    #: The first elements of `FAILURES` stand for these.
    failures: tuple[Failure, ...] = ()
    #: Where the kernels, models and functions are that leave all state as it was if they raise an error.
    harmless: frozenset[Location | None] = frozenset()
    #: A result comes by way of a step across the batch, so a sample that has failed may have changed it.
    crosses_samples: bool = False
    #: Compiles the ops again, with each statement by itself; None if there is no statement.
    unfuse: Callable[[], tuple[Op, ...]] | None = None
    #: What runs once, before any item, on the same state.
    setup: Program | None = None
    #: Of each param that has several.
    bucket_values: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    #: A group for each size of the inputs, with a program for each size of the batch; both rising. This
    #: program is then the very last of them, but that its ports know the other shapes too.
    buckets: tuple[tuple[Program, ...], ...] = ()

    @property
    def each_bucket(self) -> list[Program]:
        return [program for group in self.buckets for program in group] or [self]

    @cached_property
    def unfused(self) -> Program:
        """It has the same buffers, and more."""
        setup = self.setup and self.setup.unfused
        if not self.unfuse and setup is self.setup:
            return self
        return replace(self, ops=self.unfuse() if self.unfuse else self.ops, unfuse=None, setup=setup)

    def find(self, kind: type[_Kind]) -> list[_Kind]:
        """The ops of one kind, inside bodies too, in the order written."""
        return [op for op in flatten(self.ops) if isinstance(op, kind)]

    def find_with_setup(self, kind: type[_Kind]) -> list[_Kind]:
        return [*(self.setup.find(kind) if self.setup else ()), *self.find(kind)]

    def functions(self) -> list[tuple[str, Path]]:
        """Those that nodes call, or that build a model; each with the folder that it is found from."""
        sources = filter(None, (op.request.source for op in self.find_with_setup(Infer)))
        builders = [(it.function, it.folder) for it in sources if it.function]
        return [*((op.function, op.folder) for op in self.find_with_setup(Call)), *builders]

    def failure_in(self, flags: Array, told: set[Failure]) -> RunError | None:
        """From the flags that stand for a whole item. Each notice is given once, and added to ``told``."""
        for position in flags[: len(self.failures)].nonzero()[0]:
            error = (failure := self.failures[position]).error(flags[position])
            if failure.fatal:
                return error
            if failure.before and failure not in told:
                told.add(failure)
                notice(str(error))
        return None

    @cached_property
    def exhaustions(self) -> list[int]:
        """The places of the flags that say that a loop has used up its passes."""
        return [place for place, failure in enumerate(self.failures) if not failure.fatal]

    @property
    def rows(self) -> int:
        """How many items run at a time: the samples of a batch, or one."""
        return self.batch or 1

    @property
    def most_rows(self) -> int:
        return max(it.rows for it in self.each_bucket)

    @property
    def mixes_samples(self) -> bool:
        """By its own word, a sample's results depend on which others share its batch."""
        return self.rows > 1 and any(op.across_samples for op in self.written)

    @property
    def input_ports(self) -> dict[str, Port]:
        return {name: self.endpoints[name].port for name in self.inputs}

    @cached_property
    def taken(self) -> tuple[str, ...]:
        """What an item may hold: the inputs, their positions, and its own number."""
        positions = (it.position.name for it in self.input_ports.values() if it.position)
        return (*self.inputs, *positions, *[ITEM] * self.draws)

    @property
    def draws(self) -> bool:
        """Whether each item draws random numbers."""
        return ITEM in self.endpoints

    @cached_property
    def fed(self) -> tuple[str, ...]:
        """The inputs, and what gpuflow sets beside them."""
        beside = [name for input in self.inputs for name in self.endpoints[input].companions]
        return tuple(dict.fromkeys([*self.taken, *beside, *filter(None, [self.batch_count])]))

    @cached_property
    def fetched(self) -> tuple[str, ...]:
        """The outputs, and what the host needs beside them."""
        return tuple(dict.fromkeys([*self.outputs, *self.for_host]))

    @cached_property
    def for_host(self) -> tuple[str, ...]:
        """The outputs' counts and sizes, and the failures. They come to the host even if outputs do not."""
        ends = [self.endpoints[name] for name in self.outputs]
        extents = filter(None, (it for end in ends for it in (end.count, end.corner)))
        return (*extents, *[FAILURES] * bool(self.failures))
