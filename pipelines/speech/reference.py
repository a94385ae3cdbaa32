"""The model as transformers runs it, on the host."""

import functools

import numpy as np
import torch
from transformers import Wav2Vec2FeatureExtractor, Wav2Vec2ForCTC

load = functools.cache(Wav2Vec2ForCTC.from_pretrained)


def tokens(audio, start, margin, seconds, source):
    sound, first = (audio, margin // 320) if start else (audio[margin:], 0)
    sound = np.pad(sound, (0, max(720 - len(sound), 0)))
    wave = Wav2Vec2FeatureExtractor()(sound, sampling_rate=16000, return_tensors="pt").input_values
    with torch.no_grad():
        best = load(source, dtype=torch.float32)(wave).logits[0].argmax(1).tolist()
    pairs = list(zip([0, *best], best, strict=False))[first : first + 50 * seconds]
    return [token for before, token in pairs if token not in (0, before)]
