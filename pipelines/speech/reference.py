"""The model as transformers runs it, on the host."""

import functools
import itertools

import torch
from transformers import Wav2Vec2FeatureExtractor, Wav2Vec2ForCTC

load = functools.cache(Wav2Vec2ForCTC.from_pretrained)


def tokens(audio, source):
    wave = Wav2Vec2FeatureExtractor()(audio, sampling_rate=16000, return_tensors="pt").input_values
    with torch.no_grad():
        frames = load(source, dtype=torch.float32)(wave).logits[0].argmax(1).tolist()
    return [token for token, _ in itertools.groupby(frames) if token]
