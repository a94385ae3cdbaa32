"""Turns a text file, one sentence a line, into the inputs of pipeline.yaml. Needs tokenizers."""

import argparse
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path, help="the text file")
    parser.add_argument("tokens", type=Path, help="the .npz file to write")
    parser.add_argument("--length", type=int, default=64, help="the pipeline's param of that name")
    arguments = parser.parse_args()
    try:
        sentences = arguments.sentences.read_text(encoding="utf-8").splitlines()
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.sentences}: {error}")

    tokenizer = Tokenizer.from_pretrained(REPOSITORY)
    tokenizer.enable_truncation(arguments.length)
    tokenizer.enable_padding(length=arguments.length)
    encoded = tokenizer.encode_batch(sentences)
    if cut := sum(bool(sentence.overflowing) for sentence in encoded):
        print(f"{cut} cut short at {arguments.length} tokens; raise --length to keep more", file=sys.stderr)
    np.savez(
        arguments.tokens,
        input_ids=np.array([sentence.ids for sentence in encoded], np.int64),
        attention_mask=np.array([sentence.attention_mask for sentence in encoded], np.int64),
        token_type_ids=np.array([sentence.type_ids for sentence in encoded], np.int64),
    )
    print(f"wrote {len(encoded)} sentences to {arguments.tokens}")


if __name__ == "__main__":
    main()
