"""Real weights, and the libraries that people use beside transformers."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
    BitsAndBytesConfig,
)

import kvplugins
from models import SMALL_KIVI, close, generate, layers_config, noise, tokens

TEXT = "The lighthouse keeper climbed the stairs each night, lit the lamp, and wrote the names of passing ships in a"


@pytest.mark.thorough
@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "auto"), [("openai-community/gpt2", AutoModelForCausalLM), ("google/flan-t5-small", AutoModelForSeq2SeqLM)]
)
def test_real_text_models(name, auto):
    model, ids = auto.from_pretrained(name), AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    stock, ours, lossy = (generate(model, ids, spec, new=10) for spec in (None, "auto", SMALL_KIVI))
    assert ours.sequences.equal(stock.sequences) and lossy.sequences.equal(stock.sequences)
    close(ours.logits, stock.logits)
    assert not lossy.logits.equal(stock.logits)


@pytest.mark.hub
def test_whisper(kernel_calls):
    model = AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    features = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
    options = {"language": "en", "min_new_tokens": 10, "max_new_tokens": 10, "return_dict_in_generate": True}
    stock = model.generate(features, **options).sequences
    assert model.generate(features, cache_implementation="plugin:auto", **options).sequences.equal(stock)
    assert (
        model.generate(features, cache_implementation=f"plugin:{SMALL_KIVI}", **options).sequences.shape == stock.shape
    )
    assert kernel_calls


@pytest.mark.hub
def test_smollm2_generates_through_the_fused_kernel(kernel_calls):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    ids = tokenizer(", ".join(map(str, range(1, 60))) + ",", return_tensors="pt").input_ids
    assert tokenizer.decode(generate(model, ids, "kivi", new=4).sequences[0, -4:]) == " 60,"
    assert len(kernel_calls) == 3 * 30


def assert_serves(model):
    stock = generate(model, tokens(12), new=3).logits
    close(generate(model, tokens(12), "auto", new=3).logits, stock)
    lossy = generate(model, tokens(12), SMALL_KIVI, new=3)
    assert 0 < (lossy.logits - stock).abs().mean() < 0.1
    assert {x.device.type for x in lossy.cache.state().values()} == {"cpu"}


def test_a_model_in_4_bits(folder):
    model = AutoModelForCausalLM.from_pretrained(
        folder(), quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="cpu"
    )
    assert model.model.layers[0].self_attn.k_proj.weight.dtype == torch.uint8
    assert_serves(model)


def test_a_model_spread_over_cpu_and_disk(folder, tmp_path):
    devices = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    devices |= {f"model.layers.{index}": "disk" if index % 2 else "cpu" for index in range(4)}
    model = AutoModelForCausalLM.from_pretrained(folder(), device_map=devices, offload_folder=tmp_path)
    assert model.model.layers[1].self_attn.k_proj.weight.is_meta
    assert_serves(model)


def test_each_layer_follows_the_device_of_its_keys():
    cache = kvplugins.make_cache(layers_config("full", "full"), SMALL_KIVI)
    for index, device in enumerate(("cpu", "meta")):
        cache.update(noise(9).to(device), noise(9).to(device), index)
    assert {name[0] + x.device.type for name, x in cache.state().items() if x.ndim} == {"0cpu", "1meta"}


@pytest.mark.thorough
@pytest.mark.slow
def test_tensor_parallelism_on_two_ranks(folder, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    specs = ["auto", SMALL_KIVI, "offloaded"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run(
        [*launcher, Path(__file__).with_name("rank.py"), folder(), *specs],
        check=True,
        cwd=tmp_path,
        env=env,
        timeout=240,
    )
    model = AutoModelForCausalLM.from_pretrained(folder())
    half = model.config.num_key_value_heads // 2
    expected = {spec: [generate(model, tokens(12), spec).sequences.tolist(), half] for spec in specs}
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)] == [expected] * 2
