"""What the nodes so far have named, and how a node's text is resolved against it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from gpuflow.compute.builder import Shared
from gpuflow.data.ports import FitMode, Port
from gpuflow.errors import Location, SpecError, did_you_mean
from gpuflow.ops import Target
from gpuflow.spec import expressions, limits, regions
from gpuflow.spec.cursor import Cursor
from gpuflow.tensor import DTYPES, Buffer, Region, Shape, describe


@dataclass(frozen=True)
class Named:
    """A buffer or a view. ``count`` and ``size`` may name buffers that come later."""

    region: Region
    storage: Region
    where: Cursor
    view: bool = False
    count: str | None = None
    fit: FitMode | None = None
    size: str | None = None
    fill: float = 0
    sample_rate: int | None = None
    names: tuple[str, ...] = ()

    def port(self, name: str, shape: Shape, counted: bool) -> Port:
        dtype = self.region.dtype
        return Port(name, shape, dtype, counted, self.fit, self.fill, self.sample_rate, self.names)


class Common(TypedDict):
    """The fields that every op takes from its node."""

    name: str
    node: str
    location: Location
    after: tuple[str, ...]
    stream: str | None


@dataclass(frozen=True)
class Tuning:
    """Settings that replace a kernel node's own."""

    block: tuple[int, ...] | None = None
    defines: tuple[tuple[str, str], ...] = ()


class Scope:
    def __init__(self, folder: Path, target: Target, tuning: Mapping[str, Tuning]) -> None:
        self.folder = folder
        self.target = target
        self.tuning = tuning
        #: What expressions see: params, loop variables and the sizes of buffers.
        self.names: dict[str, Any] = {"sm_count": target.sm_count}
        self.buffers: dict[str, Named] = {}
        self.inputs: Sequence[str] = ()
        self.batched = False
        #: For each node, the ops that an ``after`` on it waits for.
        self.stands_for: dict[str, tuple[str, ...]] = {}
        self.left_out: set[str] = set()
        self.files: dict[Path, None] = {}
        self.unchecked: list[str] = []
        self.hints: dict[str, None] = {}
        self.tally = limits.Tally()
        self.memo: dict[Any, Any] = {}
        self.computed = Shared()
        #: The ``repeat`` loops around this node, and around each name that ``compute`` created.
        self.repeats: tuple[str, ...] = ()
        self.created: dict[str, tuple[str, ...]] = {}
        #: Those of their buffers whose content was known, and was used in place of a load.
        self.read_as_numbers: set[Buffer] = set()
        #: Params whose default is a float. To ``compute`` they stay floats when set to a whole number.
        self.float_params: set[str] = set()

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
        if (text, folder) not in self.memo:
            path = Path(os.path.abspath(self.folder / os.path.expanduser(text)))
            if not (os.path.isdir if folder else os.path.isfile)(path):
                beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
                hint = did_you_mean(path.name, (name for name in beside if Path(name).suffix == path.suffix))
                message = f"there is no {'folder' if folder else 'file'} {path}"
                hint = hint or "; paths are relative to the pipeline file"
                if os.path.exists(text):
                    hint = f"; paths are relative to the pipeline file, so give {os.path.abspath(text)}"
                raise SpecError(message + hint, where.location)
            self.memo[text, folder] = path
            if not folder:
                self.files[path] = None
        found: Path = self.memo[text, folder]
        return found

    def define(self, name: str, named: Named) -> None:
        if name in self.names:
            raise SpecError(f"the name '{name}' is taken; nodes, buffers and params share one namespace")
        region = named.region
        stride = tuple(step // region.dtype.itemsize for step in region.strides)
        self.buffers[name] = named
        self.names[name] = expressions.Sized(name, region.size, region.nbytes, region.shape, stride)

    def define_buffer(self, buffer: Buffer, where: Cursor, **details: Any) -> Named:
        region = buffer.region()
        storage = region if buffer.shape == buffer.storage_shape else buffer.storage()
        self.define(buffer.name, named := Named(region, storage, where, **details))
        return named

    def named(self, name: str) -> Named:
        if name in self.buffers:
            return self.buffers[name]
        if name in self.left_out:
            raise SpecError(f"the buffer '{name}' does not exist, because its 'when' is false")
        if name in self.names or name in self.stands_for:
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
        raise SpecError(
            f"'{region.label}' is pageable host memory, which {user} cannot use; "
            "copy it to a device buffer, or give it 'memory: mapped'"
        )


def require_addressable(region: Region, alignment: int, user: str) -> None:
    """Refuses a region that the GPU cannot take as one pointer."""
    require_visible(region, user)
    if not region.contiguous:
        cause = " ('pad_to' leaves gaps)" if region.buffer.shape != region.buffer.storage_shape else ""
        raise SpecError(
            f"'{region.label}' is not contiguous{cause}, so {user} cannot take it as a pointer; "
            "copy it to a buffer of its own. A kernel can also take the whole buffer and its .stride"
        )
    if region.offset % alignment and region.size:
        raise SpecError(
            f"'{region.label}' is misaligned: it starts at byte {region.offset} of '{region.buffer.name}', "
            f"but {user} needs a multiple of {alignment}; round the rows up with 'pad_to', "
            "or copy it to a buffer of its own"
        )
