"""Writes step.pt2, which is one step of a GPT-2. Needs the extra `transformers`."""

import argparse
from pathlib import Path

import torch
from transformers import DynamicCache, GPT2LMHeadModel


class Past(DynamicCache):
    """The pipeline's buffer as a cache: [layers, keys and values, heads, room, 64]."""

    def __init__(self, buffer, position):
        super().__init__()
        self.buffer, self.position = buffer, position

    def update(self, keys, values, layer, *_, **__):
        self.buffer[layer].index_copy_(2, self.position, torch.cat([keys, values]))
        return self.buffer[layer].split(1)


class Step(torch.nn.Sequential):
    def forward(self, token, position, past):
        at = position.long().view(1)
        hidden = torch.where(torch.arange(past.shape[3]) > at, -torch.inf, 0).view(1, 1, 1, -1)
        found = self[0](token.view(1, 1), Past(past, at), attention_mask=hidden, position_ids=at[None])
        return {"logits": found.logits[0, 0]}


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    source, folder = "distilbert/distilgpt2", Path(__file__).parent
    # That is GPT-2's own activation, as one kernel.
    settings = {"activation_function": "gelu_pytorch_tanh", "attn_implementation": "eager"}
    model = GPT2LMHeadModel.from_pretrained(source, dtype=torch.float32, **settings)
    config, scalar = model.config, torch.tensor(0, dtype=torch.int32)
    past = torch.zeros(config.n_layer, 2, config.n_head, 16, config.n_embd // config.n_head)
    any_room = None, None, {3: torch.export.Dim("room", max=config.n_positions)}
    program = torch.export.export(Step(model).eval(), (scalar, scalar.clone(), past), dynamic_shapes=any_room)
    torch.export.save(program, folder / "step.pt2")
    print(f"wrote step.pt2 in {folder}")


if __name__ == "__main__":
    main()
