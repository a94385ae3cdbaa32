"""Clients that others wrote: Triton's, over HTTP and gRPC, and curl."""

import io
import json
import queue
import shutil
import subprocess
import wave
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

from tests.server.support import tensor
from tests.text.support import by_the_library, sentences


def coloured(colour, kind="JPEG"):
    Image.new("RGB", (80, 60), colour).save(file := io.BytesIO(), kind)
    return file.getvalue()


def wav(level, length):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(np.full(length, level * 32768, np.int16).tobytes())
    return file.getvalue()


def total_of(text, server):
    ids = by_the_library(text, path=str(server.folder / "tokenizer.json")).ids
    return sum(place * it for place, it in enumerate(ids, 1))


class Client:
    def __init__(self, server, way):
        self.way, self.library = (
            way,
            pytest.importorskip(f"tritonclient.{'grpc' if way == 'grpc' else 'http'}"),
        )
        self.own = self.library.InferenceServerClient(server.grpc if way == "grpc" else server.address)
        self.error = self.library.InferenceServerException

    def inputs(self, **arrays):
        from tritonclient.utils import np_to_triton_dtype

        made = [
            self.library.InferInput(name, it.shape, np_to_triton_dtype(it.dtype))
            for name, it in arrays.items()
        ]
        keywords = {"binary_data": False} if self.way == "json" else {}
        return [
            one.set_data_from_numpy(it, **keywords) for one, it in zip(made, arrays.values(), strict=True)
        ]

    def infer(self, model, *outputs, settings=None, **arrays):
        keywords = {"binary_data": False} if self.way == "json" else {}
        wanted = [self.library.InferRequestedOutput(it, **keywords) for it in outputs]
        reply = self.own.infer(model, self.inputs(**arrays), outputs=wanted, **settings or {})
        return [reply.as_numpy(it) for it in outputs]


@pytest.fixture(params=["json", "binary", "grpc"])
def client(request, server):
    yield (made := Client(server, request.param))
    made.own.close()


def test_it_tells_of_itself_and_its_models(client):
    own, plain = client.own, {"as_json": True} if client.way == "grpc" else {}
    assert own.is_server_live() and own.is_server_ready() and own.is_model_ready("double", "1")
    assert not own.is_model_ready("absent")
    assert own.get_server_metadata(**plain)["name"] == "gpuflow"
    metadata = own.get_model_metadata("sound", **plain)
    assert [
        (it["name"], it["datatype"], list(map(int, it["shape"])))
        for it in metadata["inputs"] + metadata["outputs"]
    ] == [
        ("sound", "BYTES", [-1, 1]),
        ("loudest", "FP32", [-1]),
        ("sound", "FP32", [-1, -1]),
        ("sound.shape", "INT64", [-1, 1]),
    ]
    config = own.get_model_config("colours", **plain)
    config = config.get("config", config)
    assert config["max_batch_size"] > 1000 and config["dynamic_batching"]["preferred_batch_size"] == [4]
    assert [it["data_type"] for it in config["input"] + config["output"]] == [
        "TYPE_STRING",
        "TYPE_FP32",
        "TYPE_INT32",
    ]
    assert "words" in json.dumps(own.get_model_repository_index(**plain))

    def counts():
        (found,) = own.get_inference_statistics("double", **plain)["model_stats"]
        figures = (
            found.get("inference_count"),
            found.get("execution_count"),
            found["inference_stats"]["success"].get("count"),
        )
        return np.array([int(it or 0) for it in figures])

    before = counts()
    client.infer("double", "y", x=np.ones((20, 3), np.float32))
    assert (counts() - before).tolist() == [20, 3, 1]
    with pytest.raises(client.error, match="did you mean 'double'"):
        own.get_model_metadata("doubel")


@pytest.mark.parametrize("count", [0, 1, 9, 1000])
def test_a_request_has_any_number_of_samples(client, count):
    x = np.random.default_rng(0).random((count, 3), np.float32)
    np.testing.assert_array_equal(client.infer("double", "y", x=x)[0], 2 * x, strict=True)


def test_every_datatype_comes_back_as_it_went(client):
    arrays = {
        "a_bool": np.array([True, False]),
        "a_uint8": np.uint8([0, 255]),
        "a_int16": np.int16([-32768, 1]),
        "a_uint64": np.array([1, 2**64 - 1], np.uint64),
        "a_int64": np.int64([-(2**63), 2**53 + 1]),
        "a_float16": np.float16([0.1, 65504]),
        "a_float32": np.float32([np.nan, -np.inf]),
        "a_float64": np.float64([0.1, 5e-324]),
        "a_complex64": np.float32([[1, 2], [3, 4]]),
        "a_float8_e5m2": np.float32([0.5, -2]),
        **({} if client.way == "json" else {"a_bfloat16": np.array([1.5, -3], ml_dtypes.bfloat16)}),
    }
    *found, noise = client.infer("kinds", *arrays, "noise", **arrays)
    for got, expected in zip(found, arrays.values(), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
    assert noise == 7


def test_texts_and_pairs(client, server):
    texts = [*sentences(70, 28), "привет 你好", ""]
    (totals,) = client.infer("words", "total", text=np.array(texts, object)[:, None])
    assert totals.tolist() == [total_of(it, server) for it in texts]
    (totals,) = client.infer("words", "total", text=np.array([["the cat", "sat"]], object))
    assert totals.tolist() == [total_of(("the cat", "sat"), server)]
    (echoed,) = client.infer("echo", "text", text=np.array([["The CAT"], ["привет"]], object))
    assert [it if isinstance(it, str) else it.decode() for it in echoed[:, 0]] == ["the cat", "привет"]


def test_files_and_their_tensors(client):
    pixels = np.full((2, 50, 70, 3), [[[[9, 8, 7]]], [[[1, 2, 3]]]], np.uint8)
    assert client.infer("colours", "colour", photo=pixels)[0].tolist() == [[9, 8, 7], [1, 2, 3]]
    if client.way == "json":
        return
    photos = [coloured((200, 0, 0)), coloured((0, 99, 0), "PNG"), coloured((0, 0, 50), "TIFF")] * 3
    colour, strongest = client.infer(
        "colours", "colour", "strongest", photo=np.array(photos, object)[:, None]
    )
    np.testing.assert_allclose(colour, [[200, 0, 0], [0, 99, 0], [0, 0, 50]] * 3, atol=3)
    assert strongest.tolist() == [0, 1, 2] * 3
    pytest.importorskip("av")
    sounds = np.array([[wav(0.5, 3)], [wav(0.25, 1)], [wav(-0.125, 2)]], object)
    sound, shapes = client.infer("sound", "sound", "sound.shape", sound=sounds)
    assert sound.tolist() == [[0.5] * 3, [0.25, 0, 0], [-0.125, -0.125, 0]] and shapes.tolist() == [
        [3],
        [1],
        [2],
    ]


def test_an_error_names_its_sample_and_compression_works(client):
    x = np.ones((30, 3), np.float32)
    key = "compression_algorithm" if client.way == "grpc" else "request_compression_algorithm"
    for algorithm in ("gzip", "deflate"):
        assert client.infer("double", "y", x=x, settings={key: algorithm})[0].sum() == 180
    x[[11, 25], 0] = 1000
    with pytest.raises(client.error, match=r"(400|INVALID_ARGUMENT).*too large \(in sample 11\)"):
        client.infer("double", "y", x=x)


def test_a_stream_of_grpc_requests_is_answered_in_order(server):
    client, replies = Client(server, "grpc"), queue.SimpleQueue()
    client.own.start_stream(lambda result, error: replies.put(error or result))
    for number in (1, 1000, 3):
        client.own.async_stream_infer(
            "double", client.inputs(x=np.full((1, 3), number, np.float32)), request_id=str(number)
        )
    first, error, last = (replies.get(timeout=60) for _ in range(3))
    client.own.close()
    assert (first.as_numpy("y")[0, 0], last.as_numpy("y")[0, 0], last.get_response().id) == (2, 6, "3")
    assert str(error).startswith("request '1000': ") and "too large" in str(error)


def test_typed_contents_and_the_health_service_of_grpc(server):
    grpc = pytest.importorskip("grpc")
    pytest.importorskip("tritonclient.grpc")
    from tritonclient.grpc import service_pb2, service_pb2_grpc

    request = service_pb2.ModelInferRequest(model_name="double", id="7")
    request.inputs.add(name="x", datatype="FP32", shape=[1, 3], contents={"fp32_contents": [1, 2, 3]})
    with grpc.insecure_channel(server.grpc) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        reply = stub.ModelInfer(request)
        request.model_name = "absent"
        (refused,) = stub.ModelStreamInfer(iter([request]))
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
    assert np.frombuffer(reply.raw_output_contents[0], np.float32).tolist() == [2, 4, 6]
    assert reply.id == refused.infer_response.id == "7" and "absent" in refused.error_message


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl(server, tmp_path):
    def curl(path, *flags):
        command = ["curl", "-s", "--noproxy", "*", "--expect100-timeout", "100", "-m", "60", *flags]
        return json.loads(subprocess.check_output([*command, server.address + path], cwd=tmp_path))

    (tmp_path / "a.png").write_bytes(coloured((1, 2, 30), "PNG") + bytes(2 << 20))
    np.save(tmp_path / "x.npy", np.float32([1, 2, 3]))
    assert curl("/colours", "--data-binary", "@a.png") == {"colour": [1, 2, 30], "strongest": "blue"}
    assert curl("/colours?outputs=strongest", "-XPOST", "-T", "a.png", "-HTransfer-Encoding: chunked") == {
        "strongest": "blue"
    }
    assert (
        curl("/double", "-d", '{"x": [1, 2, 3]}')
        == curl("/double", "--data-binary", "@x.npy")
        == {"y": [2, 4, 6]}
    )
    for flags in (("-d", "The cat"), ("-d", '{"text": "The cat"}'), ("--json", '{"text": "The cat"}')):
        assert curl("/echo", *flags) == {"text": "the cat"}
    assert curl("/echo", "-d", '{"text"}', "-HContent-Type: text/plain")["text"].startswith('{ " text')
    assert "--data-binary" in curl("/colours", "-F", "photo=@a.png")["error"]
    assert "--data-binary" in curl("/colours", "-d", "@a.png")["error"]
    assert "form" in curl("/echo", "-d", "text=cat")["error"]


def test_whoever_shares_a_batch_each_gets_its_own_result_or_error(server):
    def ask(number):
        is_bad, texts = number % 3 == 0, sentences(number % 5 + 1, 28, number)
        match number % 4:
            case 0:
                status, found = server.ask("/double", {"x": [1000 * is_bad, number, 0]})
                return found == (
                    {"error": "compute 'double': too large"} if is_bad else {"y": [0, 2 * number, 0]}
                )
            case 1:
                status, found = server.ask(
                    "/colours", coloured((number % 250,) * 3)[: 400 if is_bad else None]
                )
                return status == 400 if is_bad else abs(found["colour"][0] - number % 250) <= 1
            case _:
                given = [tensor("text", [[it] for it in texts + ["a " * 40] * is_bad], "BYTES")]
                status, found = server.ask("/v2/models/words/infer", {"inputs": given, "id": str(number)})
                if is_bad:
                    return status == 400 and f"(in sample {len(texts)})" in found["error"]
                return found["outputs"][0]["data"] == [total_of(it, server) for it in texts] and found[
                    "id"
                ] == str(number)

    with ThreadPoolExecutor(24) as pool:
        assert [number for number, is_right in enumerate(pool.map(ask, range(400))) if not is_right] == []
    assert server.metric("failures_total", model="double") >= 34 and server.metric("queued") == 0
    assert (
        server.metric("run_seconds_count", model="words")
        >= 130
        <= server.metric("queue_seconds_count", model="words")
    )
