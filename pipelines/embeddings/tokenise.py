"""Turns a text file, one sentence a line, into the inputs of pipeline.yaml.

Needs tokenizers and huggingface-hub.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def load_tokenizer():
    settings = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
    tokenizer = Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": None}))
    # From version 1 on, a tokenizer is compiled before it encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path, help="the text file")
    parser.add_argument("tokens", type=Path, help="the .npz file to write")
    parser.add_argument("--length", type=int, default=64, help="the pipeline's param of that name")
    arguments = parser.parse_args()
    length = arguments.length
    if length < 3:
        parser.error("--length must be at least 3, since a start and an end token are added")
    try:
        sentences = arguments.sentences.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.sentences}: {error}")

    tokenizer = load_tokenizer()
    input_ids, attention_mask, token_type_ids = np.zeros((3, len(sentences), length), np.int64)
    for row, sentence in enumerate(sentences):
        ids = list(tokenizer.encode(sentence).ids)
        if len(ids) > length:
            print(f"line {row + 1} is cut from {len(ids)} tokens to {length}; see --length", file=sys.stderr)
            ids = ids[: length - 1] + ids[-1:]
        input_ids[row, : len(ids)] = ids
        attention_mask[row, : len(ids)] = 1
    np.savez(
        arguments.tokens, input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids
    )
    print(f"wrote {len(sentences)} sentences to {arguments.tokens}")


if __name__ == "__main__":
    main()
