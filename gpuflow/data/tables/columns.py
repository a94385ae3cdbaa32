"""Which of a table's columns an input takes."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from gpuflow.data import registry
from gpuflow.data.tables.cells import takes_files
from gpuflow.data.tables.protocol import UNNAMED, Table, folded
from gpuflow.data.tables.shards import KEY, Shard
from gpuflow.errors import InputError, abridged, did_you_mean, notice
from gpuflow.ports import Port, describe_port, is_for_sound


def find(name: str, table: Table) -> str | None:
    """As the table spells it, whatever its case."""
    found = [it for it in table.examples if folded(it) == folded(name)]
    exact = [it for it in found if it.strip() == name.strip()]
    if len(exact or found) > 1:
        raise InputError(f"it has several columns that are called '{name}'; rename all but one")
    return next(iter(exact or found), None)


def named(key: str, table: Table) -> list[str]:
    """Those of ``A,B``; unless one column has a comma in its name."""
    if whole := find(key, table):
        return [whole]
    return [require(it, table) for it in key.split(",")]


def require(name: str, table: Table) -> str:
    if (found := find(name, table)) is None:
        raise InputError(
            f"it has no column '{name}', only {_offer(table)}{did_you_mean(name, table.examples)}"
        )
    return found


def chosen(port: Port, key: str | None, table: Table, path: str) -> list[str]:
    if key:
        names = named(key, table)
    elif own := find(port.name, table):
        names = [own]
    else:
        names = _suitable(port, table, path)
    if port.tokenizer and len(names) > 2:
        raise InputError(f"'{port.name}' takes a text or a pair, and not {len(names)} columns")
    holds_lists = any(isinstance(it, list) for it in table.examples[names[0]])
    if port.tokenizer and port.tokenizer.pair and len(names) == 1 and not holds_lists:
        raise _no_pair(port, table, path)
    return names


def _suitable(port: Port, table: Table, path: str) -> list[str]:
    names = [name for name in table.examples if _suits(name, table, port)]
    if names and not isinstance(table, Shard):
        names = [name for name in table.examples if name in names or _may_suit(name, table, port)]
    if len(table.examples) == 1:
        names = list(table.examples)
    # The photos of a shard may be of several formats.
    rows = zip(*(table.examples[it] for it in names), strict=True)
    are_one = (
        isinstance(table, Shard)
        and takes_files(port)
        and all(sum(it is not None for it in row) < 2 for row in rows)
    )
    if port.tokenizer and port.tokenizer.pair and len(names) > 1:
        raise _no_pair(port, table, path)
    if not names or (len(names) > 1 and not are_one):
        what = "text" if port.tokenizer else describe_port(port)
        problem = f"{abridged(names, 16)} could each be" if names else f"of {_offer(table)}, none is plainly"
        raise InputError(
            f"{problem} the {what} for '{port.name}'; name one, as in {os.path.basename(path)}:COLUMN"
        )
    if table.is_spelt and list(table.examples) != ["text"]:  # its first line may have been no header
        notice(f"{path}: '{port.name}' is read from the column '{names[0]}'")
    return names


def _no_pair(port: Port, table: Table, path: str) -> InputError:
    example = f"{os.path.basename(path)}:A,B"
    return InputError(f"'{port.name}' takes a pair of texts; name two of {_offer(table)}, as in {example}")


def _offer(table: Table) -> str:
    return abridged((f"'{it}'" for it in table.examples), 16) or "none"


def _suits(name: str, table: Table, port: Port) -> bool:
    if isinstance(table, Shard):
        suffix = name.rpartition(".")[2]
        if port.tokenizer or name == KEY:
            return suffix in ("txt", "text")
        kind = registry.kind_of(f"file.{suffix}", port)
        if is_for_sound(port):
            return kind == "audio" or suffix == "npy"
        return kind == "image" or suffix == "npy" if takes_files(port) else suffix in ("cls", "npy")
    suiting, filled = _tally(name, table, port)
    return bool(suiting) if port.tokenizer else 2 * suiting > filled


def _may_suit(name: str, table: Table, port: Port) -> bool:
    """Its first cells are empty, or are such as N/A."""
    suiting, filled = _tally(name, table, port)
    return 4 * suiting >= filled and not (name.startswith(UNNAMED) and not filled)


def _tally(name: str, table: Table, port: Port) -> tuple[int, int]:
    """How many of its first cells suit the port, and how many hold anything."""
    kinds = [_kind(it, table) for it in table.examples[name] if it is not None and it != ""]
    wanted = {"list"} if port.shape else set[str]()
    wanted |= {"number"} if port.shape in ((), (1,)) else set()
    wanted |= {"file"} if takes_files(port) else set()
    return sum(it in (("text", "texts") if port.tokenizer else wanted) for it in kinds), len(kinds)


def _kind(value: Any, table: Table) -> str:
    if isinstance(value, str) and table.is_spelt:
        with contextlib.suppress(ValueError):
            float(value.replace(",", "."))
            return "number"
        if value.strip().lower() in ("true", "false"):
            return "number"
        return "list" if value.lstrip()[:1] == "[" and value.rstrip()[-1:] == "]" else "text"
    if isinstance(value, list):
        return "texts" if value and isinstance(value[0], str) else "list"
    if isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value):
        return "file"
    return "text" if isinstance(value, str) else "number" if isinstance(value, int | float) else ""
