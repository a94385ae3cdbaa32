"""What transformers' `generate` gives, on the host."""

import functools

import torch
from transformers import GPT2LMHeadModel

load = functools.cache(GPT2LMHeadModel.from_pretrained)


def tokens(prompt, new, end):
    model, ids = load("distilbert/distilgpt2", dtype=torch.float32), torch.tensor([prompt.tolist() or [end]])
    settings = {"max_new_tokens": new, "do_sample": False, "eos_token_id": end, "pad_token_id": end}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :].numpy()
