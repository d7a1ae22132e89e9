import os
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers

import kvplugins
import models
from kvplugins._registry import registry
from kvplugins_policies.kernels import cpu

if os.environ.get("PYTEST_XDIST_WORKER"):  # the workers already fill the cores
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`thorough_if(when=f)` marks as `thorough` the cases of a test for whose parameters `f` is true."""
    for item in items:
        for mark in list(item.iter_markers("thorough_if")):
            if mark.kwargs["when"](**item.callspec.params):
                item.add_marker(pytest.mark.thorough)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def install(monkeypatch):
    """Register a plugin module, or policies and adapters by name, for one test."""
    for name in ("policies", "adapters", "failures"):
        monkeypatch.setattr(registry(), name, list(getattr(registry(), name)))

    def add(module=None, package="test-plugin", adapters=None, **policies):
        hooks = SimpleNamespace(
            register_policies=kvplugins.hookimpl(lambda: policies),
            register_adapters=kvplugins.hookimpl(lambda: adapters or {}),
        )
        registry().add(package, lambda: module or hooks)

    return add


@pytest.fixture
def kernel_calls(monkeypatch):
    """Grows by one for each call of the C attention kernel."""
    calls, attend = [], cpu.attend
    monkeypatch.setattr(cpu, "attend", lambda *args: calls.append(args[0].length) or attend(*args))
    return calls


@pytest.fixture
def fed():
    """Records the shape of the ids of each forward pass of a model."""
    hooks = []

    def watch(model):
        shapes = []
        hooks.append(
            model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
        )
        return shapes

    yield watch
    for hook in hooks:
        hook.remove()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Saves a tiny model beside a tokenizer with a token for each byte, and returns the path."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    root = tmp_path_factory.mktemp("models")

    def save(name="llama"):
        if not (path := root / name).exists():
            models.build(name, vocab_size=256).save_pretrained(path)
            tokenizer.save_pretrained(path)
        return str(path)

    return save
