"""Turns a text file, one prompt a line, into a folder of inputs for pipeline.yaml. Needs transformers."""

import argparse
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", type=Path, help="the text file")
parser.add_argument("folder", type=Path, help="a new one; gets a file for each line that is not empty")
arguments = parser.parse_args()
try:
    lines = arguments.prompts.read_text("utf-8").splitlines()
    arguments.folder.mkdir(parents=True)
except (OSError, UnicodeError) as error:
    parser.error(str(error))
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
for number, line in enumerate(lines, start=1):
    if line:
        np.save(arguments.folder / f"{number}.npy", np.int32(tokenizer.encode(line)))
