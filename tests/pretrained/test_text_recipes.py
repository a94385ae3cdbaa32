"""Models for text give the answers of their own libraries."""

import json
import shutil

import numpy as np
import pytest

import gpuflow
from gpuflow import SpecError
from gpuflow.tools.new import create
from tests.examples.support import from_hub
from tests.pretrained import texts
from tests.pretrained.support import assert_agree, edit
from tests.pretrained.texts import PAIRS, TEXTS, assert_near

transformers = pytest.importorskip("transformers")
FEW = {"length": [16, 36], "batch": 4}


def mapped(model, given, backend="cpu", **params):
    with gpuflow.load(model, params).compile(backend) as executor:
        return executor.map({"text": given})


def labelled(model, given, tmp_path, backend, **params):
    (source := tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": it}) + "\n" for it in given))
    gpuflow.load(model, params).process(source, tmp_path / "out.jsonl", backend=backend)
    return list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))


def sentence_model(folder, name="BertModel", pooling=None, then=lambda modules: [], **settings):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    first = modules.Transformer(str(texts.save(folder / "base", name))), modules.Pooling(32, **pooling or {})
    library.SentenceTransformer(modules=[*first, *then(modules)], device="cpu", **settings).save(
        str(folder / "model")
    )
    return folder / "model"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return sentence_model(tmp_path_factory.mktemp("plain"), then=lambda it: [it.Normalize()])


def test_an_embedding_on_each_engine(plain, backend, engine):
    assert_near(
        mapped(plain, TEXTS, backend, engine=engine, **FEW)["embedding"], texts.embeddings(plain), 0.01
    )


def test_every_pooling_dense_layers_and_a_default_prompt(tmp_path, backend):
    import torch

    def layers(modules):
        return [
            modules.Dense(192, 24),
            modules.Dropout(),
            modules.Dense(24, 24, bias=False, activation_function=torch.nn.ReLU()),
            modules.Normalize(),
        ]

    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    settings = {"prompts": {"query": "query: "}, "default_prompt_name": "query", "truncate_dim": 20}
    for name, pooling in (("MPNetModel", {}), ("BertModel", {"include_prompt": False})):
        model = sentence_model(tmp_path / name, name, {"pooling_mode": modes, **pooling}, layers, **settings)
        found = mapped(model, TEXTS, backend, dtype="float32", **FEW)["embedding"]
        assert_near(found, texts.embeddings(model), 1e-4 if backend == "cpu" else 0.01)


def test_new_writes_it_and_the_prompt_is_a_param(plain, tmp_path):
    (file,) = create(tmp_path / "mine", str(plain))
    assert len(file.read_text().splitlines()) < 45
    assert gpuflow.load(file).program.bucket_values == {"length": (16, 24, 32, 36)}
    found = mapped(file, ["cat"], prompt="query: ", **FEW)["embedding"]
    assert_near(found, texts.embeddings(plain, ["query: cat"]), 0.01)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("modules.json", {"type": "sentence_transformers.models.LSTM"}, "has the module LSTM"),
        ("modules.json", {"type": "mine.Normalize"}, "has the module mine.Normalize"),
        ("modules.json", {"path": "../elsewhere"}, "none of the model's own"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pools by 'median'"),
        ("sentence_bert_config.json", {"query_length": 8}, "the setting 'query_length'"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "is a SparseEncoder"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "cuts off a text's start"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["mine.Own", None]}}, "own code"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(plain, tmp_path, file, changes, message):
    model = shutil.copytree(plain, tmp_path / "model")
    if file == "modules.json":
        *first, last = json.loads((model / file).read_text())
        (model / file).write_text(json.dumps([*first, last | changes]))
    else:
        edit(model / file, **changes)
    with pytest.raises(SpecError, match=message):
        gpuflow.load(model)


def test_classes_of_texts_and_pairs(tmp_path, backend):
    model = texts.save(tmp_path / "model", "BertForSequenceClassification", num_labels=7)
    given = [*TEXTS, *(it for it in PAIRS if it[1])]
    assert_agree(labelled(model, given, tmp_path, backend, **FEW), texts.classes(model, given), 0.02)


def test_reranking(tmp_path, backend):
    model = texts.save(tmp_path / "model", "BertForSequenceClassification", num_labels=1)
    assert_near(mapped(model, PAIRS, backend, **FEW)["score"], texts.logits(model), 0.02)


def test_a_saved_cross_encoder_keeps_its_settings(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    base = texts.save(tmp_path / "base", "BertForSequenceClassification", num_labels=1)
    prompt = {"prompts": {"query": "good dog: "}, "default_prompt_name": "query"}
    library.CrossEncoder(str(base), device="cpu", **prompt).save(str(model := tmp_path / "model"))
    edit(model / "sentence_bert_config.json", max_seq_length=17)
    assert_near(mapped(model, PAIRS, dtype="float32", batch=4)["score"], texts.logits(model), 1e-4)
    edit(model / "sentence_bert_config.json", processing_kwargs={"text": {"max_length": 8}})
    with pytest.raises(SpecError, match="the setting 'processing_kwargs'"):
        gpuflow.load(model)


def fetched(repository, *files):
    for file in ("config.json", "model.safetensors", "tokenizer_config.json", *files):
        from_hub(repository, file)
    return f"hf://{repository}"


@pytest.mark.parametrize(("name", "longest"), [("all-MiniLM-L6-v2", 256), ("all-mpnet-base-v2", 384)])
def test_real_embeddings(name, longest, backend):
    model = fetched(repository := f"sentence-transformers/{name}", "modules.json")
    found = mapped(model, TEXTS, backend, dtype="float32", length=[32, longest], batch=2)["embedding"]
    assert_near(found, texts.embeddings(repository), 1e-4 if backend == "cpu" else 0.01)


def test_real_classes_from_a_model_with_no_tokenizer_json(tmp_path, backend):
    model = fetched(repository := "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "vocab.txt")
    found = labelled(model, TEXTS, tmp_path, backend, dtype="float32", length=[32, 96, 512], batch=1)
    assert_agree(found, texts.classes(repository), 1e-3 if backend == "cpu" else 0.02)


def test_real_reranking(backend):
    model = fetched(repository := "cross-encoder/ms-marco-MiniLM-L6-v2", "tokenizer.json")
    found = mapped(model, PAIRS, backend, dtype="float32", length=[64, 512], batch=2)["score"]
    np.testing.assert_allclose(found, texts.logits(repository), atol=1e-3 if backend == "cpu" else 0.02)
