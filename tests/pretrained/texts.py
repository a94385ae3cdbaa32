"""Narrow text models with seeded weights, and what their own libraries make of texts."""

import numpy as np
import pytest

from tests.text.support import PAD, VOCABULARY, sentences

TEXTS = ["The cat sat on the mat.", "", "  ", "Привет, 你好! مرحبا 😀", "good dog " * 3000, *sentences(8, 70)]
PAIRS = [*zip(TEXTS, TEXTS[::-1], strict=True), (TEXTS[4], TEXTS[4] + "bad")]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}


def save(folder, name, **changes):
    import torch
    import transformers

    kind = getattr(transformers, name)
    sizes = _SIZES | {"vocab_size": len(VOCABULARY), "max_position_embeddings": 40, "pad_token_id": PAD}
    torch.manual_seed(0)
    kind(kind.config_class(**sizes | {"initializer_range": 0.2} | changes)).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=36).save_pretrained(folder)
    return folder


def embeddings(model, texts=TEXTS):
    library = pytest.importorskip("sentence_transformers")
    return library.SentenceTransformer(str(model), device="cpu").encode(texts, batch_size=1)


def classes(model, texts=TEXTS):
    import transformers

    run = transformers.pipeline("text-classification", str(model), device="cpu", top_k=5)
    given = [it if isinstance(it, str) else {"text": it[0], "text_pair": it[1]} for it in texts]
    return run(given, truncation=True)


def logits(model, pairs=PAIRS):
    import torch

    library = pytest.importorskip("sentence_transformers")
    return library.CrossEncoder(str(model), device="cpu").predict(pairs, activation_fn=torch.nn.Identity())


def assert_near(found, expected, error):
    assert np.shape(found) == np.shape(expected)
    distances, sizes = (
        np.linalg.norm(np.reshape(it, (len(it), -1)), axis=1) for it in (found - expected, expected)
    )
    np.testing.assert_array_less(distances, error * np.maximum(sizes, sizes.mean()))
