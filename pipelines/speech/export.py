"""Writes wav2vec2.pt2, which takes float32 [1, samples] of any length, and letters.txt.

Needs the extra `transformers`.
"""

import argparse
from pathlib import Path

import torch
from transformers import Wav2Vec2CTCTokenizer, Wav2Vec2ForCTC


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, wave):
        return {"logits": self.model(wave).logits}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="facebook/wav2vec2-base-960h", help="on the hub, or a folder")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", default=Path(__file__).parent, help="where to write"
    )
    arguments = parser.parse_args()
    model = Wav2Vec2ForCTC.from_pretrained(arguments.source, dtype=torch.float32)
    # Exporting traces the weights as they are, so this layer's norm is applied to them first.
    torch.nn.utils.parametrize.remove_parametrizations(model.wav2vec2.encoder.pos_conv_embed.conv, "weight")
    any_length = [{1: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(Logits(model).eval(), (torch.zeros(1, 16000),), dynamic_shapes=any_length)

    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.export.save(program, arguments.out / "wav2vec2.pt2")
    tokenizer = Wav2Vec2CTCTokenizer.from_pretrained(arguments.source)
    letters = tokenizer.convert_ids_to_tokens(range(model.config.vocab_size))
    (arguments.out / "letters.txt").write_text("".join(f"{letter}\n" for letter in letters), "utf-8")
    print(f"wrote wav2vec2.pt2 and letters.txt in {arguments.out}")


if __name__ == "__main__":
    main()
