"""A real Ray on loopback. All tests share one cluster, but for those of ``local`` itself."""

import contextlib
import os
import secrets
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuflow
from gpuflow.data.sinks.folder import FolderSink
from gpuflow.jobs.job import Job, run_job
from gpuflow.runtime.lanes.ray import connection, pool
from tests.conftest import has_gpu
from tests.failures.support import (
    folder_items,
    gated,
    holder,
    one_file_each,
    quadrupling,
    ramp,
    run,
    started,
    wait_until,
)
from tests.media import support as media
from tests.scale import project, promises
from tests.support import buffer, first_draws, halving, load, noisy
from tests.tables import support as tables
from tests.text import support as text
from tests.windows import support as windows


@pytest.fixture(scope="module", autouse=True)
def ray():
    """Keeps every process that joins the cluster on loopback, and Ray's token out of the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (connection.PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}).items():
            patch.setenv(name, value)
        # On a busy machine, an executor would go ahead without its second worker.
        patch.setattr(pool, "_PATIENCE_SECONDS", 3600)
        yield pytest.importorskip("ray")


@pytest.fixture(scope="module")
def address(ray):
    with connection.connected("local"):
        yield ray.get_runtime_context().gcs_address


@pytest.fixture(scope="module")
def batched(address):
    with promises.pipeline(batch=4).compile("cpu", ray=address) as executor:
        yield executor


@pytest.mark.parametrize("promise", promises.ALL)
def test_promises(batched, promise):
    assert batched.backend == "cpu" and batched.description.startswith("2 x cpu")
    promise(batched)


@pytest.mark.gpu
def test_promises_on_gpus(address):
    with promises.pipeline().compile(ray=address) as executor:
        assert executor.backend == "cuda"
        for promise in promises.ALL:
            promise(executor)


def test_workers_that_lack_the_files_fail_and_die(address, caplog, monkeypatch):
    beside_suspects, call = [], pool.Pool._call

    def watched_call(self, actor, *arguments):
        call(self, actor, *arguments)
        if any(task.deaths for each in actor.calls for task in each.tasks):
            beside_suspects.append(len(actor.calls) - 1)

    monkeypatch.setattr(pool.Pool, "_call", watched_call)
    pipeline = gpuflow.load(project.make(), {"folder": os.getcwd()})
    items = ramp(300)

    def failure(executor, value):
        results = []
        with pytest.raises(gpuflow.RunError) as caught:
            results.extend(executor.stream({"x": x} for x in [*items[:3], np.full(8, value), *items]))
        assert_array_equal([result["y"] for result in results], project.expected(items[:3]))
        return caught.value

    with pipeline.compile("cpu") as executor:
        at_home = failure(executor, 1_000_001)
    with pipeline.compile("cpu", ray=address) as executor:
        shutil.rmtree("project")

        # Each worker that takes this item dies. Those that follow have only the files that are shipped.
        with pytest.raises(gpuflow.RunError, match="3 workers in turn died while running item 0"):
            executor.run({"x": np.full(8, 1_000_002)})

        # Items that travel with such a one, or with one that raises, are not failed by it.
        given = [*items[:200], np.full(8, 1_000_002), np.full(8, 1_000_001), *items[200:]]
        outcomes = list(executor.stream(({"x": x} for x in given), errors="return"))
        assert "workers in turn died" in str(outcomes.pop(200)) and "unlucky" in str(outcomes.pop(200))
        assert_array_equal([result["y"] for result in outcomes], project.expected(items))
        assert set(beside_suspects) == {0}

        error = failure(executor, 1_000_001)
        assert (type(error), error.message, error.location) == (
            type(at_home),
            at_home.message,
            at_home.location,
        )
        assert f'File "{os.getcwd()}/project/main/steps.py", line 8' in error.__notes__[0]

        def kill_the_holder():
            victim = holder()
            os.kill(victim, signal.SIGKILL)
            os.unlink("gate")

        Path("gate").touch()
        caplog.clear()
        killer = threading.Thread(target=kill_the_holder)
        killer.start()
        results = [result["y"] for result in executor.stream({"x": x} for x in items)]
        killer.join()
    assert_array_equal(results, project.expected(items))
    assert "a worker died while running item" in caplog.text
    with pytest.raises(gpuflow.UsageError, match="closed"):
        executor.run({"x": items[0]})


def test_the_workers_loops_that_end_at_their_bound_are_counted(address, backend):
    with gpuflow.load(halving()).compile(backend, ray=address) as executor:
        executor.map({"x": np.int32([[2], [99], [8], [50]] * 5)})
        assert executor.exhausted == 10


def test_workers_draw_what_one_machine_does(address):
    pipeline, expected = gpuflow.load(noisy(4)), first_draws(50)
    np.save("x.npy", np.zeros((50, 3), np.float32))
    pipeline.process("x.npy", "y.npy", backend="cpu", ray=address)
    assert_array_equal(np.load("y.npy"), expected)
    with pipeline.compile("cpu", ray=address) as executor:
        assert_array_equal(executor.map({"x": np.load("x.npy")})["y"], expected)


def test_workers_decode_photos_and_skip_the_damaged(address, backend):
    photos = {f"{n}.jpg": media.photo(30, 20 + n, n)[: -50 if n == 3 else None] for n in range(7)}
    pipeline = media.passing((8, 8, 3), batch=2, fit="crop")
    flags = pipeline, "-i", f"x={media.folder_of(photos)}", "--on-error", "skip"
    media.run(*flags, "-o", "y=here.jsonl", backend=backend)
    summary = media.run(*flags, "-o", "y=there.jsonl", "--ray", address, backend=backend)
    assert summary["decoded"] == ({"gpu": 6, "cpu": 0} if backend == "cuda" else {"gpu": 0, "cpu": 6})
    assert [it["item"] for it in summary["skipped"]] == [3]
    assert media.lines("there.jsonl") == media.lines("here.jsonl")
    with gpuflow.load(pipeline).compile(backend, ray=address) as executor:
        outcomes = list(executor.stream(({"x": data} for data in photos.values()), errors="return"))
    assert "truncated" in str(outcomes.pop(3))
    assert [it["y"].tolist() for it in outcomes] == [it["y"] for it in media.lines("here.jsonl")]


def only_message(said):
    """On a busy machine, the command also says that it waits for its workers."""
    (line,) = (line for line in said.splitlines() if "workers are ready" not in line)
    return line


def test_workers_read_and_write_the_folders_themselves(address):
    gated(stop_at=0)
    one_file_each(items := ramp(40))
    Path("in/000030.npy").write_text("not an array")
    with started("-i", "x=in", "-o", "y=out/", "--ray", address) as process:
        assert holder(process) != process.pid
        process.send_signal(signal.SIGSTOP)
        Path("gate").unlink()
        wait_until(Path("out/000000.npy").exists)
        process.send_signal(signal.SIGCONT)
        said = process.communicate(timeout=120)[1].decode()
    assert process.returncode == 2 and only_message(said).startswith(f"{os.getcwd()}/in/000030.npy: "), said
    assert all(Path(f"out/{index:06d}.npy").exists() for index in range(30))

    np.save("in/000030.npy", items[30].astype(np.int64))
    assert "resuming" in only_message(run("-i", "x=in", "-o", "y=out/", "--resume", "--ray", address).stderr)
    assert_array_equal(folder_items(), 4 * items)


def test_files_that_are_not_shared_are_reported(batched, caplog, monkeypatch):
    ramp(6)
    pipeline = gpuflow.load(quadrupling())

    def process(before_the_run):
        def start(items, head_start):
            before_the_run()
            return contextlib.nullcontext(batched)

        return run_job(Job(pipeline, {"x": "x.npy"}, {"y": "out/"}), start)

    def after_losing_one(folder, count, report=FolderSink.report_missing):
        os.unlink("out/000002.npy")
        report(folder, count)

    monkeypatch.setattr(FolderSink, "report_missing", after_losing_one)
    assert process(lambda: None).items == 6
    assert "holds 5 of 6 results" in caplog.text
    with pytest.raises(gpuflow.UsageError, match=r"does not see .*x\.npy"):
        process(lambda: os.unlink("x.npy"))


def test_stdin_to_stdout(address):
    quadrupling()
    items = ramp(500)
    with started("-i", "x=-", "-o", "y=-", "--ray", address) as process:
        data, said = process.communicate(items.tobytes(), 120)
    assert data == (4 * items).tobytes(), said


@pytest.mark.skipif(has_gpu(), reason="needs a cluster with no GPU")
def test_cuda_never_falls_back(address):
    with pytest.raises(gpuflow.UsageError, match="the cluster has none"):
        promises.pipeline().compile("cuda", ray=address)


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_local_stays_on_loopback_and_ends_with_the_run(backend, monkeypatch, ray):
    import psutil  # Ray brings its own

    for name in connection.PRIVATE:  # the command must set them itself
        monkeypatch.delenv(name)
    gated(stop_at=50)
    ramp(100)
    asked = "auto" if backend == "cpu" and not has_gpu() else backend
    with started("-i", "x=x.npy", "-o", "y=y.npy", "--ray", "local", backend=asked) as process:
        worker = psutil.Process(holder(process))
        family = psutil.Process(process.pid).children(recursive=True)
        assert worker in family and worker.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
        hosts = set()
        for member in [psutil.Process(process.pid), *family]:
            with contextlib.suppress(psutil.NoSuchProcess):
                # That is the process which would ask for the cloud's metadata.
                assert "dashboard.py" not in " ".join(member.cmdline())
                hosts |= {
                    end.ip for link in member.net_connections() for end in (link.laddr, link.raddr) if end
                }
        assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        process.send_signal(signal.SIGTERM)
        said = process.communicate(timeout=120)[1].decode()
    assert process.returncode == 130 and "Traceback" not in said
    assert ("because the cluster has no GPU" in said) == (asked == "auto")
    assert not Path("y.npy").exists()
    wait_until(lambda: not any(is_running(member.pid) for member in family))


def test_tables_of_texts_and_photos_are_decoded_by_the_workers(address):
    spec, texts = text.summing(truncate=True), text.sentences(3000, 40)
    expected = text.summed(texts)
    source = tables.parquet("in.parquet", {"id": range(3001), "text": [*texts, None]})
    flags = {"ray": address, "keep": "id", "on_error": "skip"}
    text.process(spec, source, "out.parquet", items=1000, **flags)
    summary = text.process(spec, source, "out.parquet", resume=True, **flags)
    rows = tables.rows_of("out.parquet")
    assert text.pairs_of(rows) == expected and [it["id"] for it in rows] == list(range(3000))
    assert summary["truncated"] == sum(len(it.split()) > 30 for it in texts[1000:])
    assert (summary["resumed"], len(summary["skipped"])) == (1000, 1)
    with gpuflow.load(spec).compile("cpu", ray=address) as executor:
        assert executor.map({"text": texts})["total"].tolist() == [it for it, _ in expected]
        assert text.pairs_of(executor.submit({"text": it}).result() for it in texts[:5]) == expected[:5]

    source = tables.shard("in.tar", {f"{n}.jpg": media.photo(20, 30, n) for n in range(9)})
    spec = tables.passing([4, 4, 3], "uint8", fit="stretch")
    assert tables.results(spec, source, ray=address, keep="__key__") == tables.results(
        spec, source, keep="__key__"
    )


def test_pieces_are_cut_and_joined_by_the_driver(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipeline = load(
        buffer("n", [3], "int32"),
        buffer("at", [3], "int64"),
        buffer("x", [3, 6], "int32", window={"margin": 1, "edge": "edge"}, count="n", position="at"),
        buffer("y", [3, 4], "int32", join="x"),
        {"compute": "shift", "do": "y = x[:, arange(2, 6)] + 1000 * int32(at)[:, None]\nlength = n.copy()"},
        inputs=["x"],
        outputs=["y", "length"],
        batch=True,
    )
    folder = windows.saved(a=np.arange(9), b=np.arange(2))
    pipeline.process(folder, ["y=out/", "rows.jsonl"], backend="cpu", ray=address)
    assert np.load("out/a.npy").tolist() == [1, 2, 3, 4, 4005, 4006, 4007, 4008, 8008]
    assert [it["length"] for it in media.lines("rows.jsonl")] == [6, 6, 2, 3]
