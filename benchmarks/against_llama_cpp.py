"""A compiled `kivi+static` step beside llama.cpp's, on SmolLM2-135M's shapes in 16 bits.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf

builds llama.cpp for this processor. It gets random weights, and has to compute its context, which takes minutes:
`--folder` keeps that for the next run.
"""

import ctypes
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch

from common import STATIC, Stepper, filled, load, median_seconds, run

F16, Q4_0, Q8_0 = llama_cpp.GGML_TYPE_F16, llama_cpp.GGML_TYPE_Q4_0, llama_cpp.GGML_TYPE_Q8_0
SETTINGS = {"f16": (F16, False), "f16, flash": (F16, True), "q8_0, flash": (Q8_0, True), "q4_0, flash": (Q4_0, True)}
ROUNDS, STEPS = 12, 8
ROOM = 2 * (ROUNDS + 2) * STEPS


def write_random_model(path, config):
    width, inner, stored = config.hidden_size, config.intermediate_size, config.num_key_value_heads * config.head_dim
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2**14)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    layer = {"attn_q": (width, width), "attn_k": (stored, width), "attn_v": (stored, width)}
    layer |= {"attn_output": (width, width), "attn_norm": (width,), "ffn_norm": (width,)}
    layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    shapes = {f"blk.{index}.{name}": x for index in range(config.num_hidden_layers) for name, x in layer.items()}
    generator = np.random.default_rng(0)
    for name, shape in ({"token_embd": (config.vocab_size, width), "output_norm": (width,)} | shapes).items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            writer.add_tensor(f"{name}.weight", generator.normal(0, 0.02, shape).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Theirs:
    """A context of llama.cpp that holds `tokens`. Calling it decodes one more."""

    def __init__(self, weights, setting, tokens, threads, folder):
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_batch = tokens + ROOM, 512
        options.n_threads = options.n_threads_batch = threads
        options.type_k = options.type_v = SETTINGS[setting][0]
        options.flash_attn_type = int(SETTINGS[setting][1])
        self.context = llama_cpp.llama_init_from_model(weights, options)
        saved, count = folder / f"{setting} {tokens}.state", ctypes.c_size_t()
        if saved.exists():
            if not llama_cpp.llama_state_load_file(self.context, bytes(saved), None, 0, ctypes.byref(count)):
                raise SystemExit(f"llama.cpp cannot read {saved}. Delete it.")
        else:
            for ids in np.array_split(np.random.default_rng(0).integers(10, 1000, tokens), -(-tokens // 512)):
                self(ids.tolist())
            llama_cpp.llama_state_save_file(self.context, bytes(saved), None, 0)
        assert llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(self.context), 0) == tokens - 1

    def __call__(self, ids=(1,)):
        ids = (llama_cpp.llama_token * len(ids))(*ids)
        if llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(ids, len(ids))):
            raise SystemExit("llama.cpp failed to decode.")
        llama_cpp.llama_synchronize(self.context)


def step(options):
    """the median step, the engines taking turns of 8 steps"""
    model, lengths = load(getattr(torch, options.dtype)), (64, options.tokens)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        if not (path := folder / "random.gguf").exists():
            write_random_model(path, model.config)
        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        weights = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        works = {
            (f"llama.cpp {setting}", tokens): Theirs(weights, setting, tokens, options.threads, folder)
            for setting in SETTINGS
            for tokens in lengths
        }
        print(f"llama-cpp-python {llama_cpp.__version__}:", llama_cpp.llama_print_system_info().decode(), flush=True)
        compiled = torch.compile(model.__call__, fullgraph=True, dynamic=False)
        for tokens in lengths:
            works["kivi", tokens] = Stepper(model, filled(model, "kivi", tokens))
            for name in options.compiled:
                held = filled(model, name, tokens, room=options.tokens + ROOM - tokens)
                works[f"{name}, compiled", tokens] = Stepper(compiled, held, device=model.device)
        seconds = median_seconds(model.device, works, ROUNDS, STEPS)
    fastest = min(seconds[f"llama.cpp {setting}", options.tokens] for setting in SETTINGS)
    for name in dict.fromkeys(name for name, _ in works):
        empty, full = (seconds[name, tokens] for tokens in lengths)
        print(f"{name:26} {1e3 * empty:5.1f} ms at 64 tokens, {1e3 * full:5.1f} at {lengths[1]}: {full / fastest:.2f}x")


def configure(parser):
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16"], help="of our side")
    parser.add_argument("--compiled", nargs="*", default=["kivi+static"], help=f"specs, or {STATIC!r}")
    parser.add_argument("--folder", type=Path)


if __name__ == "__main__":
    run(__doc__, [step], configure)
