"""Access, overload, clients that stall or leave, processes that die, and the ways in which a server ends."""

import contextlib
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuflow
from tests import models
from tests.failures.support import kernel
from tests.server.support import answer, doubling, gated, serving, spec, tensor, until
from tests.support import buffer, command, first_draws, noisy, write


def ran(folder):
    return list(map(int, (folder / "ran").read_text().split())) if (folder / "ran").exists() else []


def summing():
    nodes = [buffer("x", [1], "int32"), buffer("total", [1], "int32", init=0)]
    do = "assert x[0] != 13, 'early'\ntotal += x\nassert total[0] < 100, 'late'"
    return spec("sum", [*nodes, {"compute": "add", "do": do}], ["x"], ["total"], batch=False)


def test_what_is_unsafe_or_wrong_does_not_start(tmp_path, monkeypatch):
    from gpuflow.cli.app import app

    monkeypatch.delenv("GPUFLOW_TOKEN", raising=False)
    double, total = (str(write(tmp_path, it, f"{it['name']}.yaml")) for it in (doubling(), summing()))
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        for flags, message in [
            ([double, "--host", "0.0.0.0"], "GPUFLOW_TOKEN"),
            ([total], "--shared-state"),
            ([total, "--shared-state", "--executors", "2"], "one executor"),
            ([double, double], "two pipelines are called 'double'"),
            ([double, "-p", "size=1"], "no pipeline has the param 'size'"),
            ([double, "--max-body", "lots"], "such as 64MiB"),
            ([double, "--port", str(taken.getsockname()[1])], "already in use"),
            ([double, "--port", "0", "--grpc-port", str(taken.getsockname()[1])], "another --grpc-port"),
        ]:
            with pytest.raises(gpuflow.UsageError, match=message):
                app(["serve", "--backend", "cpu", *flags], standalone_mode=False)


def test_a_kernel_that_mixes_samples_is_never_served(backend, tmp_path):
    code = "__global__ void leak(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x ^ 1]; }"
    leak = {"kernel": "leak", "code": code, "grid": [1], "block": [4], "args": ["x", "y"]}
    nodes = [buffer("x", [4], "float32"), buffer("y", [4], "float32"), leak]
    done = command(
        "serve", write(tmp_path, spec("leak", nodes, ["x"], ["y"])), "--port", 0, "--backend", backend
    )
    assert done.returncode == 1 and "ready" not in done.stderr
    assert re.search(r"pipeline\.yaml:\d+:\d+: kernel 'leak' mixes the samples", done.stderr)


def test_the_token_guards_all_but_health(tmp_path):
    grpc = pytest.importorskip("grpc")
    with serving(tmp_path, [doubling()], "--grpc-port", 0, GPUFLOW_TOKEN="open sesame") as server:
        for path, body in [("/double", {"x": [1, 2, 3]}), ("/metrics", None), ("/v2/models/double", None)]:
            for wrong in ("", "Bearer open", "Basic open sesame", "Bearer \xff"):
                assert server.ask(path, body, Authorization=wrong)[0] == 401
            assert server.ask(path, body, Authorization="Bearer open sesame")[0] == 200
        assert server.ask("/absent", b"")[0] == 401
        assert [
            server.ask(f"/v2/{it}")[0] for it in ("health/live", "health/ready", "models/double/ready")
        ] == [200] * 3
        with grpc.insecure_channel(server.grpc) as channel:
            about, ready = (
                channel.unary_unary(f"/inference.GRPCInferenceService/Server{it}")
                for it in ("Metadata", "Ready")
            )
            assert ready(b"") and about(b"", metadata=[("authorization", "Bearer open sesame")])
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                about(b"")
        addresses = {it.laddr.ip for it in server.children("worker")[0].net_connections()}
        assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"} and "sesame" not in server.said


def test_without_a_token_no_other_site_s_page_may_call_it(server):
    for origin, status in (("https://example.com", 403), ("null", 403), ("http://localhost:3000", 200)):
        assert server.ask("/double", {"x": [1, 2, 3]}, Origin=origin)[0] == status


def test_overload_leavers_failures_and_the_end(backend, tmp_path):
    flags = "--workers", 2, "--max-queue", 12
    with serving(tmp_path, [gated(tmp_path), doubling()], *flags, backend=backend) as server:
        status, found = server.ask("/gated", {"x": [13]})
        assert (status, "secret" in found["error"], "secret.txt" in server.said) == (500, False, True)
        assert server.ask("/gated", {"x": [14]})[0] == 500

        def begin(numbers):
            for number in numbers:
                queued = server.metric("queued")
                yield server.begin("/gated", {"x": [number]})
                until(lambda: server.metric("queued") > queued)  # noqa: B023

        staying, leaving = list(begin(range(-1, -7, -1))), list(begin(range(100, 106)))
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(lambda it: server.ask("/gated", {"x": [it]})[0], range(200, 236))) == {503}
        assert server.ask("/double", {"x": [1, 2, 3]}) == (200, {"y": [2, 4, 6]})
        for connection in leaving:
            connection.close()
        until(lambda: server.metric("requests_total", status="499") == 6)

        stalled = server.raw(b"POST /double HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
        server.process.send_signal(signal.SIGTERM)
        until(lambda: server.ask("/v2/health/ready")[0] == 503)
        with stalled:
            assert stalled.recv(12) == b"HTTP/1.1 503"
        workers = server.children("worker")
        (tmp_path / "open").touch()
        assert list(map(answer, staying)) == [(200, {"x": [it]}) for it in range(-1, -7, -1)]
        assert server.process.wait(60) == 0 and not any(it.is_running() for it in workers)
    assert sorted(ran(tmp_path)) == [-6, -5, -4, -3, -2, -1, 13, 14]


def test_clients_that_stall_give_way(tmp_path):
    nodes = [buffer("x", [1], "uint8"), {"compute": "grow", "do": "y = x + zeros(30000000, uint8)"}]
    size, head = 60 << 20, "POST /v2/models/{}/infer HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n"
    with (
        serving(tmp_path, [doubling(), spec("grow", nodes, ["x"], ["y"], False)], "--max-queue", 1) as server,
        contextlib.ExitStack() as stack,
    ):
        asked = {"inputs": [tensor("x", [7], "UINT8")], "parameters": {"binary_data_output": True}}
        unread = stack.enter_context(contextlib.closing(server.begin("/v2/models/grow/infer", asked)))
        until(lambda: server.metric("samples_total"))
        stalled = [
            stack.enter_context(server.raw(head.format("double", size).encode() + bytes(size - 1)))
            for _ in range(3)
        ]
        assert server.ask("/double", {"x": [1, 2, 3]})[0] == 200
        time.sleep(1.5)
        assert server.ask("/double", b'{"x": [1, 2, 3]}' + b" " * size)[0] == 200
        assert stalled[0].recv(12) == b"HTTP/1.1 408" and server.peak_bytes() < 1 << 30
        with pytest.raises(Exception, match=r"IncompleteRead|reset"):
            answer(unread)


def test_samples_draw_by_their_order_of_arrival_at_any_executor(backend, tmp_path):
    def draws(rows):
        status, reply = server.ask(
            "/v2/models/noisy/infer", {"inputs": [tensor("x", np.zeros((rows, 3)), "FP32")]}
        )
        assert status == 200, reply
        return np.float32(reply["outputs"][0]["data"]).reshape(rows, 3).tolist()

    with serving(tmp_path, [noisy(4, name="noisy")], "--executors", 2, backend=backend) as server:
        in_turn = [row for rows in [1, 6, 2] * 4 for row in draws(rows)]
        with ThreadPoolExecutor(8) as clients:
            at_once = [row for rows in clients.map(draws, [1, 3] * 16) for row in rows]
    expected = first_draws(100).tolist()
    assert in_turn == expected[:36] and sorted(at_once) == sorted(expected[36:])


def test_a_process_that_dies_fails_only_its_own_and_is_replaced(backend, tmp_path):
    with serving(tmp_path, [gated(tmp_path), doubling()], "--executors", 2, backend=backend) as server:
        waiting = {number: server.begin("/gated", {"x": [number]}) for number in range(-1, -25, -1)}
        until(lambda: server.metric("queued") == 24)
        victim = next(it for it in server.children("worker") if it.ppid() == server.process.pid)
        ports = {it.raddr.port for it in victim.net_connections() if it.raddr}
        own = {number for number, it in waiting.items() if it.sock.getsockname()[1] in ports}
        victim.kill()
        until(lambda: "another is started" in server.said)
        (tmp_path / "open").touch()
        for number, connection in waiting.items():
            with pytest.raises(OSError) if number in own else contextlib.nullcontext():
                assert answer(connection) == (200, {"x": [number]})
        until(lambda: server.ask("/v2/health/ready")[0] == 200)

        server.children("executor")[0].kill()
        until(lambda: "an executor has ended" in server.said)
        statuses = set()
        # One that comes to the dead one's socket is lost, or answered only by its successor.
        for probe in [server.begin("/v2/health/ready") for _ in range(24)]:
            with contextlib.suppress(OSError):
                statuses.add(answer(probe)[0])
        assert 503 in statuses
        until(lambda: server.ask("/v2/health/ready")[0] == 200)
        assert [server.ask("/double", {"x": [it] * 3})[1]["y"][0] for it in range(20)] == list(
            range(0, 40, 2)
        )
        assert (server.metric("restarts_total"), server.metric("queued")) == (2, 0)

        others = server.children("worker") + server.children("executor")
        server.process.kill()
        until(lambda: not any(it.is_running() and it.status() != "zombie" for it in others))


def test_it_is_live_but_not_ready_while_it_loads(tmp_path):
    slow = gated(tmp_path)
    slow["nodes"][0]["init"] = -1
    with serving(tmp_path, [slow], ready=False) as server:
        until(lambda: ran(tmp_path))
        assert server.ask("/v2/health/live") == (200, {"live": True})
        assert server.ask("/v2/health/ready") == (503, {"ready": False})
        assert server.ask("/gated", {"x": [1]})[0] == 503
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0


def test_shared_state_is_one_and_is_never_served_half_written(backend, tmp_path):
    counter = summing()
    counter["nodes"][0]["init"] = 5
    with serving(tmp_path, [counter], "--shared-state", backend=backend) as server:
        replies = [server.ask("/sum", {"x": [it]}) for it in (1, 13, 2, 100)]
        assert [found.get("total", status) for status, found in replies] == [[1], 400, [3], 400]
        assert server.process.wait(60) == 1 and "'total' is wrong now" in server.said


@pytest.mark.gpu
@pytest.mark.parametrize("executors", [1, 2])
def test_a_fault_of_the_gpu_fails_what_waits_and_ends_it(tmp_path, executors):
    guilty = kernel("guilty", "y[0] = x[0] == 40 ? *(volatile unsigned*)(size_t)(x[0] * 4) : 1;")
    faulty = spec("faulty", [buffer("x"), buffer("y"), guilty], ["x"], ["y"], batch=False)
    with serving(tmp_path, [faulty], "--executors", executors, backend="cuda") as server:
        assert server.ask("/faulty", {"x": [1] * 8})[0] == 200
        assert server.ask("/faulty", {"x": [40] * 8})[0] == 500
        assert server.process.wait(60) == 1 and "GPU unusable" in server.said


def test_a_model_gets_smaller_batches_unless_the_size_is_chosen_or_fixed(tmp_path, caplog):
    from gpuflow.cli.serve import loaded

    def negating(name, rows):
        models.onnx_model(
            tmp_path / f"{name}.onnx", f"(float[{rows},2] x) => (float[{rows},2] y) {{ y = Neg(x) }}"
        )
        nodes = [
            buffer("x", ["batch", 2], "float32"),
            {"infer": "model", "model": f"{name}.onnx", "inputs": ["x"], "outputs": ["y"]},
        ]
        return str(
            write(tmp_path, spec(name, nodes, ["x"], ["y"]) | {"params": {"batch": 16}}, f"{name}.yaml")
        )

    def sizes(*params):
        return [[it.batch for it in own.program.each_bucket] for own in loaded(files, params)]

    files = [negating("a", "n"), negating("b.1", "n"), negating("fixed", 16)]
    assert sizes("b.1.batch=4") == [[1, 2, 4, 8, 16], [4], [16]] and "full size of 16" in caplog.text
    assert sizes("batch=[2, 16]", "fixed.batch=16") == [[2, 16], [2, 16], [16]]
    with loaded(files[:1], ())[0].compile("cpu") as executor:
        np.testing.assert_array_equal(
            executor.map({"x": (x := np.ones((19, 2), np.float32).cumsum(0))})["y"], -x
        )
