"""What the nodes so far have named, and how a node's text is resolved against it."""

from __future__ import annotations

import collections
import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from gpuflow.compute.builder import PipelineTables
from gpuflow.compute.values import new_buffer
from gpuflow.engines import hub
from gpuflow.engines.resolve import export_hint
from gpuflow.errors import Location, SpecError, UseSite, did_you_mean
from gpuflow.nodes.findings import CountedAxis, Findings, Form, Provisional
from gpuflow.ops import NodeInfo, Target
from gpuflow.ports import ArrayFiles, Filter, FitMode, Port, Tokenizing, Window
from gpuflow.spec import expressions, limits, regions
from gpuflow.spec.cursor import Cursor
from gpuflow.tensor import DTYPES, Buffer, Region, Shape, describe


@dataclass(frozen=True)
class Symbol:
    """A buffer or a view. The buffers that it names may come later."""

    region: Region
    storage: Region
    where: Cursor
    view: bool = False
    count: str | None = None
    fit: FitMode | None = None
    size: str | None = None
    fill: float = 0
    filter: Filter = "bilinear"
    shortest: int | None = None
    sample_rate: int | None = None
    names: tuple[str | None, ...] = ()
    tokenizer: Tokenizing | None = None
    mask: str | None = None
    types: str | None = None
    window: Window | None = None
    position: str | None = None
    join: str | None = None
    #: The ``size`` of an output, as against that of a ``fit``.
    corner: str | None = None
    #: It is an input whose leading axis holds samples.
    batched: bool = False
    provisional: Provisional | None = None

    def port(self, name: str, shape: Shape, counted: bool) -> Port:
        dtype = self.region.dtype
        described = self.fit, self.fill, self.sample_rate, self.names, self.filter, self.shortest
        parts: dict[str, Any] = {"window": self.window, "cornered": bool(self.corner)}
        return Port(name, shape, dtype, counted, *described, self.tokenizer, **parts)


class Followed(NamedTuple):
    """The counts that have come to a name with its value."""

    shape: Shape
    counts: dict[int, Region]


class OpFields(TypedDict):
    """The fields that every op takes from its node."""

    name: str
    node: str | None
    location: Location
    after: tuple[str, ...]
    stream: str | None
    across_samples: bool


@dataclass(frozen=True)
class Tuning:
    """Settings that replace a node's own."""

    block: tuple[int, ...] | None = None
    defines: tuple[tuple[str, str], ...] = ()
    #: For ``infer``.
    engine: str | None = None
    compile: bool = False


class Unaddressable(SpecError):
    """A region does not lie as its user needs it, though a copy of it would."""

    def __init__(self, region: Region, message: str, location: Location | None = None) -> None:
        super().__init__(message, location)
        self.region = region


class Alias(NamedTuple):
    """A region of the caller's that stands in for an input or output of a used pipeline."""

    site: UseSite
    name: str
    region: Region
    is_input: bool

    @property
    def keys(self) -> tuple[tuple[object, str], tuple[object, str]]:
        """For this use alone, and for all that a loop makes of its node."""
        return (self.site.name, self.name), (self.site.location, self.name)


class Scope:
    """That of a used pipeline has its own names, and shares the rest, which goes by full names."""

    def __init__(
        self,
        folder: Path,
        target: Target,
        tuning: Mapping[str, Tuning],
        arrays: ArrayFiles,
        chosen: Mapping[str, int],
        memos: dict[Path, dict[Any, Any]],
        earlier: Scope | None = None,
    ) -> None:
        """``earlier`` has been through the same nodes. What it has read and found is kept.

        ``chosen`` has the params with buckets that do not take their last. All buckets share ``memos``.
        """
        self.arrays, self.chosen = arrays, chosen
        self.bucket_values: dict[str, tuple[int, ...]] = {}
        self.findings: Findings = earlier.findings if earlier else Findings()
        self.provisional: dict[Buffer, Provisional] = {}
        #: For each buffer, all the counts that have followed a value into it.
        self.hidden_counts: dict[Buffer, dict[Region, None]] = {}
        #: For each buffer, the state that statements have made it from.
        self.from_state: dict[Buffer, set[Buffer]] = {}
        #: The buffers that the nodes so far may have written, and those that are still to be added.
        self._written: set[Buffer] = set()
        self.writers: list[Iterable[Buffer]] = []
        self.aliases: list[Alias] = []
        #: What runs once; and the buffers of used pipelines.
        self.setup: list[Any] = []
        self.inner: dict[str, Symbol] = {}
        self.block_counts: collections.Counter[str] = collections.Counter()
        self.target = target
        self.tuning = tuning
        self.nodes: dict[str, NodeInfo] = {}
        #: For each node, the ops that an ``after`` on it waits for.
        self.stands_for: dict[str, tuple[str, ...]] = {}
        #: The same for the ``after`` of an ``allocate``, which holds back whatever uses the buffer.
        self.held_back: dict[Buffer, tuple[str, ...]] = {}
        self.files: dict[Path, None] = earlier.files if earlier else {}
        self.unchecked: list[str] = []
        self.hints: dict[str, None] = {}
        self.tally = limits.Tally()
        self.computed = PipelineTables()
        #: The latest buffer of each name that ``compute`` created.
        self.creations: dict[str, Buffer] = {}
        #: Buffers that have their purpose though no op reads them.
        self.needed: set[Buffer] = set()
        self._memos = memos
        self._start(folder, "")

    def _start(self, folder: Path, prefix: str) -> None:
        self.folder = folder
        #: What its names start with in full.
        self.prefix = prefix
        self.memo = self._memos.setdefault(folder, {})
        #: What expressions see: params, loop variables and the sizes of buffers.
        self.names: dict[str, Any] = {"sm_count": self.target.sm_count}
        #: The built-in names that statements have read.
        self.constants_read: set[str] = set()
        self.params_as_set: dict[str, Any] = {}
        self.buffers: dict[str, Symbol] = {}
        self.inputs: Sequence[str] = ()
        self.outputs: Sequence[str] = ()
        self.final: Sequence[str] = ()
        self.in_setup = True
        self.batched = False
        self.batch_count = ""
        self.left_out: set[str] = set()
        #: The loops and branches around this node, and around each name that ``compute`` created.
        self.blocks: tuple[str, ...] = ()
        self.created: dict[str, tuple[str, ...]] = {}
        #: The index of each ``repeat`` around this node.
        self.indexes: tuple[Region | None, ...] = ()
        self.followed: dict[str, Followed] = {}
        #: Counts that come with each item, and were needed before they were allocated.
        self.awaited: dict[str, Buffer] = {}
        #: For each name that would be a view in NumPy, what it would share its memory with.
        self.views: dict[str, tuple[Region, ...]] = {}
        #: The axes that end at their count, as what a mask has taken does.
        self.strict: set[CountedAxis] = set()
        #: Lets the caller of a used pipeline put a region of its own in place of a new buffer.
        self.bind: Callable[[str, Symbol], Symbol] | None = None

    def child(self, name: str, folder: Path) -> Scope:
        """For the ``use`` node with this full name."""
        child = copy.copy(self)
        child._start(folder, f"{name}.")
        return child

    def hint(self, message: str, location: Location | None) -> None:
        """For ``check``. It is given once, however often a loop repeats it."""
        self.hints[f"{location}: hint: {message}"] = None

    def text(self, template: str, where: Cursor) -> str:
        text = template
        if "{" in template:
            with where:
                text = expressions.fill_in(template, self.names)
                self.tally.add("filled text", len(text))
        if "\0" in text:
            raise SpecError("no name or path can hold the character NUL; remove it", where.location)
        return text

    def integer(self, expression: Any, where: Cursor, least: int = 0) -> int:
        with where:
            return expressions.integer(expression, self.names, least)

    def truth(self, expression: Any, where: Cursor) -> bool:
        with where:
            return expressions.truth(expression, self.names)

    def sizes(self, listed: Sequence[Any], where: Cursor, least: int = 0) -> tuple[int, ...]:
        """A list of whole numbers, in which ``x.shape`` stands for all of its own."""
        sizes: list[int] = []
        for position, expression in enumerate(listed):
            with where[position]:
                value = expressions.evaluate(expression, self.names)
                values = value if isinstance(value, tuple) else (value,)
                sizes += (expressions.as_integer(size, least) for size in values)
        return tuple(sizes)

    def path(self, template: str, where: Cursor, folder: bool = False) -> Path:
        text = self.text(template, where)
        if (text, folder) not in self.memo and text.startswith(hub.PREFIX) and not folder:
            with where:
                self.memo[text, folder] = path = hub.fetch(text)
            self.files[path] = None
        if (text, folder) not in self.memo:
            path = Path(os.path.abspath(self.folder / os.path.expanduser(text)))
            if not (os.path.isdir if folder else os.path.isfile)(path):
                beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
                hint = did_you_mean(path.name, (name for name in beside if Path(name).suffix == path.suffix))
                message = f"there is no {'folder' if folder else 'file'} {path}"
                hint = hint or export_hint(path) or "; paths are relative to the pipeline file"
                if os.path.exists(text):
                    hint = f"; paths are relative to the pipeline file, so give {os.path.abspath(text)}"
                if os.path.isdir(path):
                    message, hint = f"{path} is a folder", "; name a file in it"
                raise SpecError(message + hint, where.location)
            self.memo[text, folder] = path
            if not folder:
                self.files[path] = None
        found: Path = self.memo[text, folder]
        return found

    def define(self, name: str, named: Symbol) -> Symbol:
        if name in self.names:
            raise SpecError(f"the name '{name}' is taken; nodes, buffers and params share one namespace")
        if name == "e" and name in self.constants_read:  # a common name, which was likely read too soon
            raise SpecError(
                "'e' is read above, where it is still 2.718; set it before that, or write np.e there"
            )
        named = self.bind(name, named) if self.bind else named
        region = named.region
        stride = tuple(step // region.dtype.itemsize for step in region.strides)
        self.buffers[name] = named
        number = [named.provisional.plain] if named.provisional else []
        self.names[name] = expressions.Sized(name, region.size, region.nbytes, region.shape, stride, *number)
        return named

    def introduce(self, name: str, named: Symbol) -> None:
        """For a new name among the outputs of a model or a used pipeline."""
        if self.prefix + name in self.stands_for and name not in self.left_out:
            raise SpecError(f"the name '{name}' is taken; nodes, buffers and params share one namespace")
        if name in self.inputs:
            raise SpecError(f"'{name}' is an output of this node, so it cannot be an input of the pipeline")
        self.define(name, named)

    def define_buffer(self, buffer: Buffer, where: Cursor, **details: Any) -> Symbol:
        region = buffer.region()
        storage = region if buffer.shape == buffer.storage_shape else buffer.storage()
        return self.define(buffer.name.removeprefix(self.prefix), Symbol(region, storage, where, **details))

    def create(
        self, name: str, form: Form, where: Cursor, location: Location, provisional: Provisional | None = None
    ) -> None:
        """Scratch for a value of ``compute``. It takes the name over from an earlier such value."""
        if name in self.left_out:
            self.named(name)
        if name in self.inputs or name == "None":
            raise SpecError(
                f"'{name}' cannot be created here" + "; allocate an input above" * (name != "None")
            )
        if name in self.created:
            del self.names[name]
        self.created[name] = self.blocks
        self.views.pop(name, None)
        self.define_buffer(
            buffer := new_buffer(self.prefix + name, *form, location), where, provisional=provisional
        )
        if provisional:
            self.provisional[buffer] = provisional
        if name[0] != "_" and self.buffers[name].region.buffer is buffer:
            self.creations[buffer.name] = buffer

    def reform(self, name: str, form: Form) -> None:
        """For the rest of a walk that has to be made again, so that it finds what follows from this."""
        old = self.buffers[name]
        buffer = new_buffer(old.region.buffer.name, *form, old.region.buffer.location)
        buffer.role = old.region.buffer.role
        del self.names[name]
        self.define_buffer(buffer, old.where, provisional=old.provisional)

    def may_be_written(self, buffer: Buffer) -> bool:
        """By a node so far. A kernel may write all that it is given, as its signature is not known yet."""
        while self.writers:
            self._written.update(self.writers.pop())
        return buffer in self._written

    def is_from_outside(self, name: str) -> bool:
        """Whether a created name is older than the innermost loop or branch, and so must keep its buffer."""
        return self.created[name][: len(self.blocks)] != self.blocks

    def named(self, name: str) -> Symbol:
        if name in self.buffers:
            return self.buffers[name]
        if name in self.left_out:
            raise SpecError(f"the buffer '{name}' does not exist, because its 'when' is false")
        if name in self.names or self.prefix + name in self.stands_for:
            raise SpecError(
                f"'{name}' is a {'param' if name in self.names else 'node'}, but a buffer is needed"
            )
        hint = did_you_mean(name, self.buffers)
        raise SpecError(f"unknown buffer '{name}'{hint or '; allocate it before its first use'}")

    def is_region(self, text: str) -> bool:
        """Whether an argument names a region rather than being an expression."""
        return text in self.buffers or (text.endswith("]") and text.partition("[")[0].strip() in self.buffers)

    def region(self, template: str, where: Cursor, padded: bool = False) -> Region:
        """With ``padded``, a buffer's bare name stands for its whole storage."""
        with where:
            text = self.text(template, where).strip()
            if text in self.buffers or "[" not in text:
                return self.named(text).storage if padded else self.named(text).region
            name, bracket, rest = text.partition("[")
            return regions.select(self.named(name.strip()).region, bracket + rest, self.names)

    def int32_scalar(self, name: str, where: Cursor) -> Region:
        region = self.region(name, where)
        if region.size != 1 or region.dtype != DTYPES["int32"]:
            found = describe(region.shape, region.dtype)
            message = f"'{region.label}' is {found}, but an int32 scalar is needed (shape: [], dtype: int32)"
            message += f"; write {region.label} = int32(...)" * (region.label in self.created)
            raise SpecError(message, where.location)
        return region


def require_visible(region: Region, user: str) -> None:
    """Refuses a region that the GPU cannot reach."""
    if region.buffer.memory == "host":
        raise Unaddressable(
            region,
            f"'{region.label}' is pageable host memory, which {user} cannot use; "
            "copy it to a device buffer, or give it 'memory: mapped'",
        )


def require_addressable(region: Region, alignment: int, user: str) -> None:
    """Refuses a region that the GPU cannot take as one pointer."""
    require_visible(region, user)
    if not region.contiguous:
        cause = " ('pad_to' leaves gaps)" if region.buffer.shape != region.buffer.storage_shape else ""
        raise Unaddressable(
            region,
            f"'{region.label}' is not contiguous{cause}, so {user} cannot take it as a pointer; "
            "copy it to a buffer of its own. A kernel can also take the whole buffer and its .stride",
        )
    if region.offset % alignment and region.size:
        raise Unaddressable(
            region,
            f"'{region.label}' is misaligned: it starts at byte {region.offset} of '{region.buffer.name}', "
            f"but {user} needs a multiple of {alignment}; round the rows up with 'pad_to', "
            "or copy it to a buffer of its own",
        )
