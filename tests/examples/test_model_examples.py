"""The embeddings and two_models examples."""

import json

import numpy as np
import pytest
from PIL import Image

import gpuflow
from gpuflow.data.convert import conform
from gpuflow.engines.python.functions import load_function
from tests.examples.support import from_hub, pipeline_file, python, require_onnx_engine, run_command
from tests.media.support import gap, scene
from tests.text import support as text

SMALL_ENCODER = """
<ir_version: 9, opset_import: ["" : 17]>
encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask,
         int64[batch, length] token_type_ids) => (float[batch, length, 200] last_hidden_state)
<int64[1] last = {2}> {
    word = Gather (words, input_ids)
    kind = Gather (kinds, token_type_ids)
    embedded = Add (word, kind)
    real = Cast <to = 1> (attention_mask)
    column = Unsqueeze (real, last)
    masked = Mul (embedded, column)
    mixed = MatMul (masked, mixing)
    last_hidden_state = Sigmoid (mixed)
}"""


@pytest.fixture
def small_encoder(tmp_path):
    """A seeded model with MiniLM's interface, and its weights. Masked tokens do not come out as zero."""
    onnx = pytest.importorskip("onnx")
    generator = np.random.default_rng(0)
    shapes = {"words": (5000, 16), "kinds": (2, 16), "mixing": (16, 200)}
    weights = {name: generator.normal(0, 0.6, shape).astype(np.float32) for name, shape in shapes.items()}
    model = onnx.parser.parse_model(SMALL_ENCODER)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(weights[name], name) for name in weights)
    onnx.save(model, tmp_path / "encoder.onnx")
    return tmp_path / "encoder.onnx", weights


def test_embeddings_pool_only_the_real_tokens(backend, engine, small_encoder, tmp_path):
    if engine == "torch" or (backend, engine) == ("cpu", "tensorrt"):
        pytest.skip(f"{engine} does not run ONNX models on {backend}")
    path, weights = small_encoder
    vocabulary = text.tokenizer(tmp_path / "tokenizer.json")
    texts = [*text.sentences(20, 18), ("the cat", "a dog")]
    params = {"model": str(path), "vocabulary": vocabulary, "engine": engine, "batch": 3, "length": [8, 20]}
    with gpuflow.load(pipeline_file("embeddings"), params).compile(backend, in_flight=2) as executor:
        results = executor.map({"text": texts})["embeddings"]

    for sentence, result in zip(texts, results, strict=True):
        tokens = text.by_the_library(sentence, path=vocabulary)
        embedded = weights["words"][tokens.ids] + weights["kinds"][tokens.type_ids]
        mean = (1 / (1 + np.exp(-embedded @ weights["mixing"]))).mean(axis=0)
        np.testing.assert_allclose(result, mean / np.linalg.norm(mean), atol=5e-4)


def test_sentences_of_like_meaning_are_nearest(backend, minilm, tmp_path):
    require_onnx_engine(backend)
    pytest.importorskip("tokenizers")
    from_hub("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    sentences = [
        "A cat sleeps on the sofa.",
        "The central bank raised interest rates again in March.",
        "There is a kitten napping on our couch.",
        "Borrowing became more expensive.",
    ]
    (source := tmp_path / "sentences.txt").write_text("\n".join(sentences))
    run_command(minilm, backend, {}, "-i", source, "-o", result := tmp_path / "embeddings.npy")

    embeddings = np.load(result)
    assert (embeddings @ embeddings.T - np.eye(4)).argmax(axis=1).tolist() == [2, 3, 0, 1]


def test_the_two_models_run_on_separate_streams(two_models):
    steps = json.loads(python("-m", "gpuflow", "plan", two_models, "--json"))["steps"]
    streams = {step["node"]: step["stream"] for step in steps}
    assert streams["classify"] != streams["segment"]


def test_masks_have_each_photos_size(backend, two_models, tmp_path):
    require_onnx_engine(backend)
    (tmp_path / "in").mkdir()
    sizes = {"wide": (90, 301), "tall": (260, 37)}
    for name, size in sizes.items():
        Image.fromarray(scene(*size)).save(tmp_path / "in" / f"{name}.png")
    places = {"masks": f"{tmp_path}/masks/*.png"}
    gpuflow.load(two_models, {"largest": 320}).process(tmp_path / "in", places, backend=backend)
    masks = load_function("reference.py:masks", two_models.parent)
    port = gpuflow.load(two_models).program.input_ports["photos"]
    for name, size in sizes.items():
        expected = masks(conform(scene(*size), port, name).array, np.array(size))
        assert gap(np.asarray(Image.open(tmp_path / "masks" / f"{name}.png")), expected) <= 2
