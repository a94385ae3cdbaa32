"""``--resume`` goes on with its own job, and with no other."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from tests.jobs.support import PLACES, SCALING, everything, numbers, process, results
from tests.media.support import clip, lines, passing

each_place = pytest.mark.parametrize("place", PLACES)


def unfinished(place, params=None, text=SCALING):
    """A run over five files that has stopped at the third, which is then mended."""
    with pytest.raises(gpuflow.InputError):
        process(numbers(a=1, b=2, c=None, d=4, e=5), place, params, text)
    numbers(c=3)


def refused(message, *arguments, **flags):
    before = everything()
    with pytest.raises(gpuflow.UsageError, match=message):
        process(*arguments, resume=True, **flags)
    assert everything() == before


@each_place
def test_only_what_is_left_is_run(place, backend):
    unfinished(place)
    summary = process("in", place, resume=True, backend=backend)
    assert (summary["resumed"], summary["items"]) == (2, 3)
    assert results(place) == {"a": 1, "b": 2, "c": 3, "d": 4, "e": 5}
    assert process("in", place, resume=True)["items"] == 0


@each_place
@pytest.mark.parametrize("finished", [True, False])
def test_another_job_is_refused_and_told_apart(place, finished):
    process(numbers(a=1, b=2), place) if finished else unfinished(place)
    shutil.copytree("in", "other")
    refused("the param 'gain' was 1, and is 5", "in", place, {"gain": 5})
    refused("the pipeline is another, or has been edited", "in", place, None, SCALING.replace("*", "+"))
    refused(r"'x' came from .*/in/?, and now comes from .*/other", "other", place)
    refused("'x' came from", "in/[ab].npy", place)


@each_place
def test_the_size_of_the_batch_and_comments_may_change(place):
    unfinished(place)
    text = "# scales\ndescription: it scales\n" + SCALING
    assert (
        process(os.path.abspath("in") + "/", place, {"rows": 7}, text, resume=True, in_flight=1)["items"] == 3
    )


@each_place
def test_a_size_of_the_batch_that_is_also_a_value_may_not(place):
    unfinished(place, None, text := SCALING.replace("x * gain", "x * rows"))
    refused("'rows' was 2, and is 3", "in", place, {"rows": 3}, text)


@pytest.mark.parametrize("changed", ["w.npy", "own.py", "helper.py"])
def test_the_files_of_the_pipeline_count(changed):
    np.save("w.npy", np.int32([1]))
    Path("own.py").write_text("import helper\ndef look(x): pass\n")
    Path("helper.py").write_text("")
    text = SCALING + "  - {allocate: w, shape: [1], dtype: int32, init: {file: w.npy}}\n"
    unfinished("y.jsonl", None, text := text + "  - {call: look, function: 'own.py:look', args: [x]}\n")
    np.save(changed, np.int32([2])) if changed == "w.npy" else Path(changed).write_text("def look(x): x\n")
    refused(f"the pipeline's files differ: {changed}", "in", "y.jsonl", None, text)


@each_place
def test_new_and_changed_files_are_run(place):
    process(numbers(b=2, d=4, f=6), place)
    summary = process(numbers(a=1, d=40, g=7), place, resume=True)
    assert (summary["resumed"], summary["items"]) == (2, 3)
    assert list(results(place).items()) == [("a", 1), ("b", 2), ("d", 40), ("f", 6), ("g", 7)]
    assert place == "out/" or [it["item"] for it in lines(place)] == [0, 1, 2, 3, 4]


def test_the_lines_of_files_that_are_gone_are_set_aside():
    process(numbers(a=1, b=2, c=3), "y.jsonl")
    os.unlink("in/b.npy")
    assert process("in", "y.jsonl", resume=True)["items"] == 0
    assert (results("y.jsonl"), results("y.jsonl.stale")) == ({"a": 1, "c": 3}, {"b": 2})


@each_place
def test_an_array_that_has_changed_is_run_again(place):
    np.save("x.npy", np.int32([1, 2, 3]))
    process("x.npy", place, items=2)
    assert process("x.npy", place, resume=True)["items"] == 1
    np.save("x.npy", np.int32([7, 8]))
    assert process("x.npy", place, resume=True)["items"] == 2 and list(results(place).values()) == [7, 8]


def test_a_rerun_that_stopped_does_not_adopt_older_files():
    process(numbers(a=1, b=2, c=3, d=4, e=5), "out/")
    unfinished("out/", {"gain": 10})
    assert process("in", "out/", {"gain": 10}, resume=True)["items"] == 3
    assert list(results("out/").values()) == [10, 20, 30, 40, 50]


@each_place
def test_a_job_may_be_moved_with_its_inputs(place, monkeypatch):
    os.mkdir("here")
    monkeypatch.chdir("here")
    unfinished(place)
    os.chdir("..")
    os.rename("here", "there")
    os.chdir("there")
    assert process("in", place, resume=True)["items"] == 3


def test_a_run_with_no_result_leaves_the_unfinished_one():
    unfinished("y.jsonl")
    numbers("bad", a=None)
    before = everything()
    with pytest.raises(gpuflow.InputError):
        process("bad", "y.jsonl")
    assert everything() == before and process("in", "y.jsonl", resume=True)["items"] == 3


@each_place
def test_results_with_no_record_are_taken_up(place, caplog):
    """As versions without a journal left them, when they were killed."""
    numbers(a=1, b=2, c=3)
    if place == "out/":
        numbers("out", a=-1, b=-2)
    else:
        whole = '{"item": 0, "source": "in/a.npy", "y": -1}\n{"item": 1, "source": "in/b.npy", "y": -2}\n'
        Path("y.jsonl.part").write_text(whole + '{"item": 2, "sou')
    assert process("in", place, resume=True)["items"] == 1
    assert results(place) == {"a": -1, "b": -2, "c": 3} and "no record of its job" in caplog.text
    refused("'gain' was 1", "in", place, {"gain": 2})


@pytest.mark.parametrize(
    ("content", "message"),
    [("?\n", "is damaged"), ("", "is damaged"), ('{"version": 99}\n', "needs a later gpuflow")],
)
def test_a_record_that_cannot_be_read_is_named(content, message):
    process(numbers(a=1), "y.jsonl")
    Path(".y.jsonl.job").write_text(content)
    refused(rf"\.y\.jsonl\.job, .*{message}", "in", "y.jsonl")


def test_a_record_that_is_cut_off_anywhere_gives_no_wrong_result():
    process(numbers(a=1, b=2, c=3), "out/")
    whole = (journal := Path("out/.gpuflow.npy.job")).read_bytes()
    for length in range(whole.index(b'{"done"'), len(whole), 5):
        journal.write_bytes(whole[:length])
        summary = process("in", "out/", resume=True)
        assert summary["items"] and results("out/") == {"a": 1, "b": 2, "c": 3}


@each_place
@pytest.mark.parametrize("change", ["none", "short", "touched", "new", "last gone", "first gone"])
def test_samples_that_mix_get_the_neighbours_of_a_whole_run(place, change):
    text = SCALING.replace("do: y = x * gain", "do: y = x * 1000 + sum(x), across_samples: true")
    process(numbers(b=1, c=2, d=3, e=4, f=5, g=6), place, None, text, items=3 if change == "short" else None)
    if "gone" in change:
        os.unlink("in/g.npy" if change == "last gone" else "in/b.npy")
    numbers(**{"touched": {"e": 4}, "new": {"dd": 9}}.get(change, {}))
    summary = process("in", place, None, text, resume=True)
    process("in", "whole.jsonl", None, text)
    assert results(place).items() >= results("whole.jsonl").items()
    assert summary["resumed"] == {"none": 6, "last gone": 4, "first gone": 0}.get(change, 2)
    assert place == "out/" or lines(place) == lines("whole.jsonl")


def test_a_module_of_the_program_counts(monkeypatch):
    (module := Path(numbers("lib", unused=0), "own_module.py")).write_text("def look(x): pass\n")
    monkeypatch.syspath_prepend(module.parent.absolute())
    unfinished(
        "y.jsonl", None, text := SCALING + "  - {call: look, function: 'own_module:look', args: [x]}\n"
    )
    module.write_text("def look(x): return None\n")
    refused("own_module.py", "in", "y.jsonl", None, text)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp"])
def test_an_image_that_is_cut_short_is_made_again(suffix):
    np.save("x.npy", np.random.default_rng(0).integers(0, 256, (3, 40, 40, 3), np.uint8))
    pipeline = gpuflow.load(passing((40, 40, 3)))
    pipeline.process("x.npy", f"out/*.{suffix}", backend="cpu")
    whole = (cut := Path(f"out/000001.{suffix}")).read_bytes()
    cut.write_bytes(whole[: len(whole) * 8 // 10])
    assert pipeline.process("x.npy", f"out/*.{suffix}", resume=True, backend="cpu")["items"] == 1
    assert cut.read_bytes() == whole


@pytest.mark.parametrize("gone", ["a", "b"])
def test_the_frames_of_a_clip_that_is_gone_are_not_lost(gone):
    pytest.importorskip("av")
    os.mkdir("in")
    clip("in/a.mp4", 5), clip("in/b.mp4", 5)
    pipeline = gpuflow.load(passing((2, 2, 3), fit="crop"))
    for place in PLACES:
        pipeline.process("in", {"y": place}, backend="cpu")
    before = lines("y.jsonl")
    os.unlink(f"in/{gone}.mp4")
    with pytest.raises(gpuflow.UsageError, match=f"{gone}.mp4 is gone"):
        pipeline.process("in", {"y": "out/"}, resume=True, backend="cpu")
    pipeline.process("in", {"y": "y.jsonl"}, resume=True, backend="cpu")
    assert lines("y.jsonl.stale") == [it for it in before if it["source"] == f"in/{gone}.mp4"]
    assert [it["y"] for it in lines("y.jsonl")] == [
        it["y"] for it in before if gone + "." not in it["source"]
    ]


#: Never edit this: it stands for what users have stored.
VERSION_1 = """\
{"version": 1, "job": {"pipeline": "64b1997c68131be3c6080aabdf5bda4f278bd7d18e6a5b7fc1f0ef3ec1ea4dec", \
"params": {"gain": 1, "rows": 2}, "files": {}, "ports": {"x": "int32[]", "y": "int32[]"}, \
"sources": {"x": ["/data/in/", "../in/"]}, "every": 1, "outputs": {"y": "y"}}}
{"input": "x", "names": ["a.npy", "b.npy", "c.npy"], "sizes": [132, 132, -1], "times": [1000, 1000, -1]}
{"done": [0, 2]}
"""


def test_a_record_of_version_1_resumes():
    for path in Path(numbers(a=1, b=2, c=3)).iterdir():
        os.utime(path, ns=(1000, 1000))
    Path(numbers("out", a=-1, b=-2, c=-3), ".gpuflow.npy.job").write_text(VERSION_1)
    assert process("in", "out/", resume=True)["items"] == 1
    assert results("out/") == {"a": -1, "b": -2, "c": 3}
