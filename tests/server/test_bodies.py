"""Bad and hostile requests: each is refused by name, takes little memory, and leaves the server as it was."""

import base64
import gzip
import io
import json
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import gpuflow
from gpuflow.errors import InputError
from tests.server.conftest import pipelines
from tests.server.support import tensor
from tests.server.test_clients import coloured, wav

X = tensor("x", [[1, 2, 3]], "FP32")


def inferring(model="double", **changes):
    return f"/v2/models/{model}/infer", {"inputs": [X | changes]}


def binary(head, data):
    text = json.dumps(head).encode()
    return text + data, {"Inference_Header_Content_Length": str(len(text))}


REFUSED = [
    (*inferring(name="z"), 400, "has no input 'z'"),
    (*inferring(shape=[3]), 400, "expected float32[3]"),
    (*inferring(shape=[]), 400, "leading axis"),
    (*inferring(shape=[2, 3]), 400, "not its stated"),
    (*inferring(shape=[-1, 3]), 400, "list of up to"),
    (*inferring(shape=[10**9, 3]), 413, "1,000,000,000 samples"),
    (*inferring(shape=[0, 2**40, 2**40]), 400, "far too large"),
    (*inferring(data=[1, "2", 3]), 400, "must be numbers"),
    (*inferring(data=[1, None, 3]), 400, "null"),
    (*inferring(data=[[1], [2, 3]]), 400, "equal lengths"),
    (*inferring(data=[1e39, 2, 3]), 400, "does not fit float32"),
    (*inferring(datatype="INT8", data=[300, 2, 3]), 400, "does not fit int8"),
    (*inferring(datatype="FLOAT"), 400, "FP32"),
    (*inferring("kinds", name="a_bool", datatype="BYTES"), 400, "takes no BYTES"),
    (*inferring(parameters={"shared_memory_region": "a"}), 400, "shared memory"),
    (*inferring(parameters={"binary_data_size": 12}), 400, "binary_data_size"),
    (*inferring("absent"), 404, "no model 'absent'"),
    ("/v2/models/double/versions/2/infer", {"inputs": [X]}, 404, "only the version 1"),
    ("/v2/models/double/infer", {"inputs": [X, X]}, 400, "twice"),
    ("/v2/models/double/infer", {"inputs": [X], "outputs": [{"name": "z"}]}, 400, "no output 'z'"),
    ("/v2/models/double/infer", b"[" * 100_000, 400, "nested too deeply"),
    ("/v2/models/double/infer", b"[" + b"{}," * 2_000_000, 413, "too many values"),
    ("/v2/models/kinds/infer", {"inputs": []}, 400, "is missing"),
    ("/kinds", {}, 400, "is missing"),
    ("/kinds", {"a_int32": [1.5, 2]}, 400, "does not fit int32"),
    ("/double", {"inputs": [X]}, 400, "/v2/models/double/infer"),
    ("/double", {"x": [1, 2]}, 400, "expected float32[3]"),
    ("/double", b"1, 2, 3", 400, "send a JSON object"),
    ("/double", None, 405, "POST"),
    ("/double", bytes((8 << 20) + 1), 413, "8,388,608 bytes"),
    ("/colours", b"", 400, "empty"),
    ("/colours", b"/etc/passwd", 400, "not an image"),
    ("/colours", {"photo": "file:///etc/passwd"}, 400, "never opened"),
    ("/colours", coloured("red")[:400], 400, "damaged"),
    ("/echo", b"caf\xe9", 400, "not UTF-8"),
    ("/echo", {"text": "\ud800"}, 400, "not valid Unicode"),
    ("/echo", {"text": ["a", "b"]}, 400, "for many"),
    ("/echo", b'["a", "b", "c"]', 400, "for many"),
    ("/echo", {"text": [["a", "b"]]}, 400, "a single one is needed"),
    ("/echo?text=a", b"", 400, "inputs go in the body"),
    ("/echo", b"a" * (2 << 20), 413, "1,048,576 characters"),
    ("/", None, 404, "/double"),
]


def test_each_is_refused_by_name(server):
    for path, body, status, words in REFUSED:
        got, found = server.ask(path, body)
        assert (got, words in found["error"]) == (status, True), (path, found)
    assert "Traceback" not in server.said


def test_text_is_read_as_it_was_saved_and_a_file_in_json_is_base64(server):
    for body, charset in (("\ufeffthe cat".encode(), "utf-8"), ("the cat".encode("utf-16"), "UTF-16")):
        assert server.ask("/echo", body, Content_Type=f"text/plain; charset={charset}")[1] == {
            "text": "the cat"
        }
    assert server.ask("/echo", b"a", Content_Type="text/plain; charset=punycode")[0] == 415
    photo = base64.encodebytes(coloured((0, 9, 0), "PNG")).decode()
    for text in (photo, f"data:image/png;base64,{photo}"):
        assert server.ask("/colours", {"photo": text})[1]["strongest"] == "green"
    assert server.ask("/words", {"text": [["a", "b"]]})[1]["room"] == 8
    assert server.ask("/kinds?outputs=a_complex64", {"a_complex64": [[1, 2], [3, 4]]})[1] == {
        "a_complex64": [[1, 2], [3, 4]]
    }


def zeros(nbytes, level=1, form=zlib.MAX_WBITS):
    packer = zlib.compressobj(level, wbits=form)
    return b"".join([*(packer.compress(bytes(1 << 20)) for _ in range(nbytes >> 20)), packer.flush()])


def test_small_bodies_that_stand_for_much_take_no_memory(server):
    tifffile, bomb = pytest.importorskip("tifffile"), zeros(400 << 20)
    Image.new("1", (16_000, 16_000)).save(png := io.BytesIO(), "PNG")
    tifffile.imwrite(tiff := io.BytesIO(), iter([bomb]), shape=(16, 16), dtype="uint8", compression="zlib")
    np.lib.format.write_array_header_1_0(
        npy := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (2**33,)}
    )
    lengths, headers = binary(
        {
            "inputs": [
                X
                | {
                    "name": "photo",
                    "datatype": "BYTES",
                    "shape": [1, 1],
                    "data": None,
                    "parameters": {"binary_data_size": 4},
                }
            ]
        },
        b"\xff" * 4,
    )
    server.ask("/colours", coloured("red", "TIFF"))
    before = server.peak_bytes()
    for status, words, (got, found) in [
        (413, "unpacked", server.ask("/double", bomb, Content_Encoding="deflate")),
        (400, "whole gzip", server.ask("/double", gzip.compress(b"{}")[:-3], Content_Encoding="gzip")),
        (400, "1,000,000 pixels", server.ask("/colours", png.getvalue())),
        (400, "1,000,000 pixels", server.ask("/colours", photo_of(1100, 1000))),
        (400, "more than its pixels", server.ask("/colours", tiff.getvalue())),
        (400, ".npy", server.ask("/double", npy.getvalue())),
        (400, "4 bytes", server.ask("/v2/models/colours/infer", lengths, **headers)),
    ]:
        assert (got, words in found["error"]) == (status, True), found
    with server.raw(b"POST /double HTTP/1.1\r\nHost: a\r\nContent-Length: 99999999999\r\n\r\n") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    grpc = pytest.importorskip("grpc")
    with grpc.insecure_channel(server.grpc, compression=grpc.Compression.Gzip) as channel:
        with pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(bytes(300 << 20))
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert server.peak_bytes() - before < 150 << 20


def photo_of(height, width):
    Image.new("RGB", (width, height)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def test_sound_is_bounded_and_opens_nothing(server):
    pytest.importorskip("av")
    (path := server.folder / "private.wav").write_bytes(wav(0.5, 10))
    assert server.ask("/sound?outputs=loudest", path.read_bytes()) == (200, {"loudest": 0.5})
    assert "longer than" in server.ask("/sound", wav(0, 1_000_000))[1]["error"]
    for text in (f"ffconcat version 1.0\nfile {path}\n", f"#EXTM3U\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST\n"):
        assert server.ask("/sound", text.encode())[0] == 400


def mutated(data, chooser):
    data = bytearray(data)
    for _ in range(chooser.randint(1, 3)):
        at = chooser.randrange(len(data) + 1)
        data[at : at + chooser.choice([0, 1, 1, 4, 99])] = chooser.choice(
            [b"", b"\xff\xff\xff\x7f", b"[", b"0", b"-", b"9" * 12, chooser.randbytes(1)]
        )
    return bytes(data)


ODD = [
    None,
    True,
    -1,
    0,
    1,
    2,
    2**70,
    1.5,
    float("nan"),
    "",
    "BYTES",
    "BOOL",
    "\ud800",
    [],
    [[]],
    [0],
    [1, 1],
    [1, 2],
    ["a"],
    [{}],
    {},
    {"a": 1},
]


def twisted(value, chooser):
    if isinstance(value, dict | list) and value and chooser.random() < 0.8:
        key = chooser.choice(list(value) if isinstance(value, dict) else range(len(value)))
        (value := value.copy())[key] = twisted(value[key], chooser)
        return value
    return chooser.choice(ODD)


def test_fuzzed_requests_are_parsed_or_refused(tmp_path, monkeypatch):
    """Any other exception would be a 500."""
    pytest.importorskip("grpc")
    from gpuflow.serve import bodies, rpc
    from gpuflow.serve.engine import model_of
    from gpuflow.serve.messages import CLASSES
    from gpuflow.serve.settings import Refusal

    monkeypatch.chdir(tmp_path)
    models = {it["name"]: model_of(gpuflow.load(it).program, 4096) for it in pipelines()}
    valid = {
        "double": X,
        "colours": tensor("photo", np.ones((1, 1, 2, 3), int), "UINT8"),
        "echo": tensor("text", [["a", "b"]], "BYTES"),
        "sound": tensor("sound", [["AAAA"]], "BYTES"),
        "kinds": tensor("a_complex64", [[1, 2], [3, 4]], "FP64"),
    }
    raws = {
        "FP32": bytes(12),
        "UINT8": bytes(6),
        "FP64": bytes(32),
        "BYTES": struct.pack("<IcIc", 1, b"a", 1, b"b"),
    }
    chooser, parsed = random.Random(0), [0] * 6
    np.save(npy := io.BytesIO(), np.ones(3))
    for _ in range(30_000):
        model, given = models[name := chooser.choice(list(valid))], valid[name]
        raw, bare = raws[given["datatype"]], {key: it for key, it in given.items() if key != "data"}
        request = {
            "id": "a",
            "parameters": {"priority": 1},
            "inputs": [given],
            "outputs": [{"name": next(iter(model.outputs)), "parameters": {}}],
        }
        head = request | {"inputs": [bare | {"parameters": {"binary_data_size": len(raw)}}]}
        try:
            match way := chooser.randrange(6):
                case 0:
                    bodies.inference(model, json.dumps(twisted(request, chooser)).encode(), None)
                case 1:
                    text = json.dumps(twisted(head, chooser)).encode()
                    bodies.inference(model, text + raw, str(len(text)))
                case 2:
                    text = json.dumps(head).encode()
                    length = chooser.choice([str(len(text))] * 9 + ["", "-1", "²", "9" * 5000])
                    bodies.inference(model, mutated(text + raw, chooser), length)
                case 3:
                    item = json.dumps(twisted({given["name"]: given["data"]}, chooser)).encode()
                    bodies.item(model, item, chooser.choice(["application/json", "text/plain", ""]), None)
                case 4:
                    bodies.item(model, mutated(npy.getvalue(), chooser), "", chooser.choice([None, "utf-16"]))
                case 5:
                    typed = {"contents": {chooser.choice(["int32", "uint64", "bool"]): [1, 0, 1]}}
                    fields = chooser.choice([{"inputs": [bare], "raw": [raw]}, {"inputs": [bare | typed]}])
                    data = CLASSES["Request"](**fields).SerializeToString()
                    rpc.inference(
                        model, rpc.parsed_request(mutated(data, chooser), chooser.choice([600, 4096]))
                    )
            parsed[way] += 1
        except (Refusal, InputError):
            pass
    assert min(parsed) > 20 and max(parsed) < 4000
