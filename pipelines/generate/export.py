"""Writes step.pt2, which is one step of a GPT-2. Needs torch and transformers."""

import argparse
from pathlib import Path

import torch
from transformers import GPT2LMHeadModel


class Step(torch.nn.Module):
    """`past`, [layers, 2, heads, room, 64], has earlier tokens' keys and values; `fresh` has this one's."""

    def __init__(self, model):
        super().__init__()
        self.body = model.transformer

    def forward(self, token, position, past):
        slots, fresh = torch.arange(past.shape[3], device=past.device), []
        own, hidden = slots[:, None] == position, torch.where(slots > position, -torch.inf, 0).to(past.dtype)
        x = self.body.wte(token[None]) + self.body.wpe(position[None])
        for block, earlier in zip(self.body.h, past, strict=True):
            parts = block.attn.c_attn(block.ln_1(x)).view(3, block.attn.num_heads, 1, -1)
            keys, values = torch.where(own, parts[1:], earlier)
            shares = torch.baddbmm(hidden, parts[0], keys.mT, alpha=keys.shape[-1] ** -0.5).softmax(-1)
            x = x + block.attn.c_proj((shares @ values).view(1, -1))
            x = x + block.mlp(block.ln_2(x))
            fresh.append(parts[1:, :, 0])
        return {"logits": (self.body.ln_f(x) @ self.body.wte.weight.T)[0], "fresh": torch.stack(fresh)}


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    source, folder = "distilbert/distilgpt2", Path(__file__).parent
    # That is GPT-2's own activation, as one kernel.
    model = GPT2LMHeadModel.from_pretrained(
        source, dtype=torch.float32, activation_function="gelu_pytorch_tanh"
    )
    config, scalar = model.config, torch.tensor(0, dtype=torch.int32)
    past = torch.zeros(config.n_layer, 2, config.n_head, 16, config.n_embd // config.n_head)
    any_room = None, None, {3: torch.export.Dim("room", max=config.n_positions)}
    program = torch.export.export(Step(model).eval(), (scalar, scalar.clone(), past), dynamic_shapes=any_room)
    torch.export.save(program, folder / "step.pt2")
    print(f"wrote step.pt2 in {folder}")


if __name__ == "__main__":
    main()
