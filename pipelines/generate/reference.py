"""What transformers' `generate` gives, on the host."""

import functools

import torch
from transformers import GPT2LMHeadModel

load = functools.cache(GPT2LMHeadModel.from_pretrained)


def tokens(prompt, new, end):
    model, ids = load("distilbert/distilgpt2", dtype=torch.float32), torch.tensor([prompt.tolist() or [end]])
    settings = {"max_new_tokens": new, "do_sample": False, "eos_token_id": end, "pad_token_id": end}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :].numpy()


def given(prompt, new, end, temperature, top_k):
    return prompt, new, end, top_k if temperature else 1


def is_possible(continuation, settings):
    """Where tokens are drawn, each must be among the likeliest."""
    prompt, new, end, top_k = settings
    if top_k == 1:
        return continuation.tolist() == tokens(prompt, new, end).tolist()
    ids = torch.tensor([*(prompt.tolist() or [end]), *continuation.tolist()])
    logits = load("distilbert/distilgpt2", dtype=torch.float32)(ids[None, :-1]).logits[
        0, -len(continuation) :
    ]
    return bool(((logits > logits.gather(1, ids[-len(continuation) :, None]) + 1e-3).sum(1) < top_k).all())
