import inspect
import os
import re
import sys

import pytest

from gpuflow.engines.python.functions import check_function, function_file, load_function
from gpuflow.errors import SpecError


def test_files_of_one_name_do_not_collide_nor_do_their_neighbours(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "shared_part.py").write_text(f"NAME = '{name}'")
        (tmp_path / name / "ops.py").write_text("import shared_part\ndef name(): return shared_part.NAME")
    assert [load_function("ops.py:name", tmp_path / name)() for name in "aba"] == ["a", "b", "a"]


def project(folder, gain, package=False):
    (folder / "lib").mkdir(parents=True, exist_ok=True)
    if package:
        (folder / "lib/__init__.py").touch()
    (folder / "lib/consts.py").write_text(f"GAIN = {gain}\nseen = []")
    (folder / "ops.py").write_text("from lib.consts import GAIN, seen\ndef gain(): return GAIN")
    return load_function("ops.py:gain", folder)


@pytest.mark.parametrize("packages", [(False, False), (True, True), (True, False), (False, True)])
def test_neighbouring_folders_of_one_name_do_not_collide(tmp_path, packages):
    first, second = project(tmp_path / "a", 2, packages[0]), project(tmp_path / "b", 7, packages[1])
    (tmp_path / "a/more.py").write_text("from lib.consts import seen\ndef get(): return seen")
    assert (first(), second()) == (2, 7)
    assert load_function("more.py:get", tmp_path / "a")() is first.__globals__["seen"]


def test_an_import_or_a_pickle_inside_a_function_gets_its_own_neighbour(tmp_path):
    body = "def get():\n    import late\n    return late.K\ndef load(data): return pickle.loads(data).K"
    for name in "abc":
        (tmp_path / name).mkdir()
        (tmp_path / name / "late.py").write_text(f"K = '{name}'\nclass A: K = K")
        (tmp_path / name / "ops.py").write_text("import late\n" * (name != "c") + f"import pickle\n{body}")
    gets, loads = ([load_function(f"ops.py:{f}", tmp_path / name) for name in "abc"] for f in ("get", "load"))
    assert [get() for get in gets * 2] == [load(b"clate\nA\n.") for load in loads * 2] == list("abcabc")


def test_a_neighbour_that_only_another_pipeline_has_is_not_found(tmp_path):
    project(tmp_path / "a", 2)
    (tmp_path / "ops.py").write_text("from lib.consts import GAIN")
    with pytest.raises(SpecError, match="No module named 'lib'"):
        load_function("ops.py:GAIN", tmp_path)
    with pytest.raises(SpecError, match="no module 'lib'"):
        check_function("lib.consts:GAIN", tmp_path)
    assert sys.modules["lib.consts"].GAIN == 2


@pytest.mark.parametrize("on_the_path", [False, True])
def test_an_edit_to_a_neighbour_counts_even_if_its_size_and_time_stay(tmp_path, monkeypatch, on_the_path):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    if on_the_path:
        monkeypatch.syspath_prepend(tmp_path)
    before = project(tmp_path, 2)
    file = tmp_path / "lib/consts.py"
    status = file.stat()
    file.write_text(file.read_text().replace("2", "3"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (before(), load_function("ops.py:gain", tmp_path)()) == (2, 3)


def test_files_in_one_folder_share_their_neighbours(tmp_path):
    (tmp_path / "common_log.py").write_text("lines = []")
    (tmp_path / "a.py").write_text("from common_log import lines\nadd = lines.append")
    (tmp_path / "b.py").write_text("from common_log import lines\nget = lines.copy")
    load_function("a.py:add", tmp_path)("first")
    assert load_function("b.py:get", tmp_path)() == ["first"]


def test_a_file_is_one_module_until_it_changes(tmp_path):
    source = """from __future__ import annotations
import dataclasses
@dataclasses.dataclass
class Total:
    value: int = 1
total = Total()
def add(): total.value += 1
def get(): return total.value
"""
    (tmp_path / "ops.py").write_text(source)
    load_function("ops.py:add", tmp_path)()
    get = load_function(f"../{tmp_path.name}/ops.py:get", tmp_path)
    assert get() == 2
    assert inspect.getsource(get) == "def get(): return total.value\n"
    (tmp_path / "ops.py").write_text(source.replace("int = 1", "int = 5"))
    assert load_function("ops.py:get", tmp_path)() == 5


def test_a_module_is_imported(tmp_path):
    assert load_function("os.path:basename", tmp_path)("a/b") == "b"
    assert function_file("os.path:basename", tmp_path) is None
    assert function_file("ops.py:f", tmp_path) == tmp_path / "ops.py"


def test_checking_runs_nothing(tmp_path):
    package = tmp_path / "unimported"
    package.mkdir()
    for file in ("__init__.py", "ops.py"):
        (package / file).write_text(f"open('{tmp_path}/ran', 'w')\nif True:\n    from os import getcwd as f")
    check_function("unimported/ops.py:f", tmp_path)
    check_function("unimported.ops:f", tmp_path)
    with pytest.raises(SpecError, match="defines no 'g'"):
        check_function("unimported.ops:g", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("attempt", [check_function, load_function])
@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("ops.py", "does not name a function"),
        ("opps.py:scale", "did you mean 'ops.py'"),
        ("ops.py:scael", "did you mean 'scale'"),
        ("broken.py:scale", "line 2"),
        ("no_such_module:scale", "no_such_module"),
    ],
)
def test_a_bad_reference(tmp_path, attempt, reference, message):
    (tmp_path / "ops.py").write_text("def scale(): pass")
    (tmp_path / "broken.py").write_text("\ndef scale(:")
    with pytest.raises(SpecError, match=re.escape(message)):
        attempt(reference, tmp_path)


def test_a_failed_import_keeps_its_cause_and_may_be_retried(tmp_path):
    (tmp_path / "ops.py").write_text(f"\nf = open('{tmp_path}/table').close")
    with pytest.raises(SpecError, match=r"FileNotFoundError.*ops\.py:2") as caught:
        load_function("ops.py:f", tmp_path)
    assert isinstance(caught.value.__cause__, FileNotFoundError)
    (tmp_path / "table").touch()
    assert load_function("ops.py:f", tmp_path).__name__ == "close"
