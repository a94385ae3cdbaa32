"""Turns prompts into the inputs of pipeline.yaml, and its results back into text. Needs transformers."""

import argparse
import json
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path, help="prompts, one a line; or the .jsonl file of a run, to print")
parser.add_argument("folder", type=Path, nargs="?", help="for prompts: a new one, to get a file for each")
arguments = parser.parse_args()
if (arguments.file.suffix == ".jsonl") == bool(arguments.folder):
    parser.error("give prompts and a folder, or a .jsonl file alone")
try:
    lines = arguments.file.read_text("utf-8-sig").splitlines()
    if arguments.folder:
        arguments.folder.mkdir(parents=True)
except (OSError, UnicodeError) as error:
    parser.error(str(error))

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
for number, line in enumerate(lines, start=1):
    if arguments.folder:
        np.save(arguments.folder / f"{number}.npy", np.int32(tokenizer.encode(line)))
    else:
        result = json.loads(line)
        prompt = np.load(result["source"]).tolist() if "source" in result else []
        print(tokenizer.decode(prompt + result["tokens"]), end="\n\n")
