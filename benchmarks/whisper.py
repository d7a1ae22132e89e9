"""Whisper with its cross-attention under a codec."""

import time
import wave
from difflib import SequenceMatcher
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers

import kvplugins
from common import run

CODECS = ["kivi(bits=8, residual=0)", "kivi(residual=0)", "kivi(bits=2, residual=0)"]
RATE = 16_000


def samples(path):
    with wave.open(str(path)) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            raise SystemExit(f"{path} is not 16-bit mono at 16 kHz.")
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15


def cross_attention(options):
    """Bytes, the median decode step, and the words that agree with the stock cache's transcripts."""
    if not options.audio:
        raise SystemExit("This needs --audio, some WAV files of English speech, each under 30 seconds.")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(options.model, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    features = processor(list(map(samples, options.audio)), sampling_rate=RATE, return_tensors="pt").input_features
    encoded = [model.to(options.device).get_encoder()(row.to(options.device)) for row in features.split(1)]
    makers = {
        "stock": lambda: transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
    }
    makers |= {codec: lambda codec=codec: kvplugins.make_cache(model, cross_attention=codec) for codec in CODECS}

    starts = []
    model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    words, steps, firsts, sizes = ({name: [] for name in makers} for _ in range(4))
    for output in encoded:
        for name, make in makers.items():
            starts.clear()
            ids = model.generate(encoder_outputs=output, cache=(cache := make()), language="en", task="transcribe")
            first, *later = np.diff(starts)
            firsts[name].append(first)
            steps[name] += later
            words[name].append(processor.decode(ids[0], skip_special_tokens=True).split())
            cross = cache.cross_attention_cache
            sizes[name] = getattr(cross, "nbytes", 0) or sum(x.keys.nbytes + x.values.nbytes for x in cross.layers)

    total = sum(map(len, words["stock"]))
    for name in makers:
        pairs = list(zip(words["stock"], words[name]))
        same = sum(block.size for pair in pairs for block in SequenceMatcher(None, *pair).get_matching_blocks())
        step = median(steps[name])
        print(
            f"{name:26} {sizes[name] / 2**20:5.1f} MiB, first step {1e3 * median(firsts[name]):4.0f} ms, "
            f"later {1e3 * step:4.1f} ms ({step / median(steps['stock']):.2f}x), {same} of {total} words, "
            f"{sum(a == b for a, b in pairs)} of {len(pairs)} transcripts"
        )


def configure(parser):
    parser.add_argument("--audio", type=Path, nargs="+")
    parser.add_argument("--model", default="openai/whisper-small")


if __name__ == "__main__":
    run(__doc__, [cross_attention], configure)
