"""The embeddings and two_models examples."""

import json

import numpy as np
import pytest

import gpuflow
from tests.examples.support import check, from_hub, pipeline_file, python, require_onnx_engine, run_command

TOKENS = ("input_ids", "attention_mask", "token_type_ids")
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


def test_embeddings_pool_only_the_real_tokens(backend, engine, small_encoder):
    if engine == "torch" or (backend, engine) == ("cpu", "tensorrt"):
        pytest.skip(f"{engine} does not run ONNX models on {backend}")
    path, weights = small_encoder
    generator = np.random.default_rng(1)
    sentences = [
        {
            "input_ids": generator.integers(0, 5000, 20),
            "attention_mask": (np.arange(20) < length).astype(np.int64),
            "token_type_ids": generator.integers(0, 2, 20),
        }
        for length in range(1, 21)
    ]
    params = {"model": str(path), "engine": engine, "batch": 3, "length": 20}
    pipeline = gpuflow.load(pipeline_file("embeddings"), params)
    with pipeline.compile(backend, in_flight=2) as executor:
        results = list(executor.stream(sentences))

    for sentence, result in zip(sentences, results, strict=True):
        embedded = weights["words"][sentence["input_ids"]] + weights["kinds"][sentence["token_type_ids"]]
        mean = (1 / (1 + np.exp(-embedded[sentence["attention_mask"] == 1] @ weights["mixing"]))).mean(axis=0)
        np.testing.assert_allclose(result["embeddings"], mean / np.linalg.norm(mean), atol=5e-4)
        check(pipeline, result, sentence)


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
    text, tokens, result = (tmp_path / name for name in ("sentences.txt", "tokens.npz", "embeddings.npy"))
    text.write_text("\n".join(sentences))
    python(minilm.with_name("tokenise.py"), text, tokens)
    inputs = [f"--input={name}={tokens}" for name in TOKENS]
    run_command(minilm, backend, {}, *inputs, f"--output=embeddings={result}")

    embeddings = np.load(result)
    assert (embeddings @ embeddings.T - np.eye(4)).argmax(axis=1).tolist() == [2, 3, 0, 1]
    pipeline = gpuflow.load(minilm)
    with np.load(tokens) as arrays:
        for row, embedding in enumerate(embeddings):
            check(pipeline, {"embeddings": embedding}, {name: arrays[name][row] for name in TOKENS})


def test_the_two_models_run_on_separate_streams(two_models):
    steps = json.loads(python("-m", "gpuflow", "plan", two_models, "--json"))["steps"]
    streams = {step["node"]: step["stream"] for step in steps}
    assert streams["classify"] != streams["segment"]
