"""The text that a model is measured on: the user's, or what the model writes itself."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .runner import Runner

Progress = Callable[[str], object]
"""It is given a line for each stage of the work."""

MIN_TOKENS = 32
_PASSAGE_TOKENS = 2048
_OWN_PASSAGES = 4
_MAX_GIVEN_PASSAGES = 8
_SNIPPET_TOKENS = 128
_CHARACTERS_PER_TOKEN = 8  # more than any common tokenizer needs, so that only a part of a long text is tokenized

# Each opens a snippet. Prose is the smaller half, since a codec fails on the kinds of text that it has never seen.
_OPENINGS = (
    "The history of",
    "import os\nimport sys\n\ndef",
    "She was born in",
    "| Year | Total |\n|---|---|\n| 19",
    "Chapter 1\n\nIt was",
    "Il était une fois",
    "Abstract\n\nWe study",
    '{"id": 1, "name":',
    "The battle began on",
    "Problem: A train travels 120",
    "Dear Ms.",
    "中国的历史",
    "The species is found in",
    "#include <stdio.h>\n\nint",
    "In 1987, the",
    "date,price,count\n2021-",
    "BREAKING NEWS:",
    "Die Geschichte der",
    '"Where have you been?"',
    "<!DOCTYPE html>\n<html>",
    "Section 4.2. The tenant shall",
    "Theorem. Let $x",
    "The album was released",
    "Москва — столица",
    "Ingredients:\n- 2",
    "$ git log\ncommit",
    "The match ended",
    "El gobierno de la",
    "Review: I bought this",
    "0.4172 0.0391 -1.2058",
)
_QUESTIONS = ("Hi! Can you help me plan a weekend away?", "Why does my program run out of memory?")


def passage_length(limit: int | None) -> int:
    """For a model with so many positions."""
    if limit is not None and limit < MIN_TOKENS:
        raise KVPluginsError(f"A calibration needs {MIN_TOKENS} positions, but the model has {limit}.")
    return _PASSAGE_TOKENS if limit is None else min(limit, _PASSAGE_TOKENS)


def given_passages(text: object, tokenizer: Any, length: int, vocabulary: int) -> list[Tensor]:
    """Up to a few passages of the user's text or token ids, evenly spread over it."""
    if isinstance(text, str):
        if tokenizer is None:
            raise KVPluginsError("To calibrate on text, pass the model's tokenizer too.")
        ids = _tokens_to_measure(tokenizer, text, length)
    elif isinstance(text, Tensor) and text.dtype in (torch.int32, torch.int64):
        ids = text.flatten().long().cpu()
    else:
        found = f"one of {text.dtype}" if isinstance(text, Tensor) else f"a {type(text).__name__}"
        raise KVPluginsError(f"text must be a string or a tensor of integer token ids, not {found}.")
    if len(ids) < MIN_TOKENS:
        raise KVPluginsError(
            f"The text has {len(ids)} tokens, and a calibration needs at least {MIN_TOKENS}. About 8,000 do well. "
            "Without a text, the model writes its own."
        )
    if not 0 <= int(ids.min()) <= int(ids.max()) < vocabulary:
        raise KVPluginsError(f"The text has token ids outside the model's {vocabulary:,}. Use its own tokenizer.")
    count = min(math.ceil(len(ids) / length), _MAX_GIVEN_PASSAGES)
    return [part[:length] for part in ids.tensor_split(count)]


def _tokens_to_measure(tokenizer: Any, text: str, length: int) -> Tensor:
    """All of a short text. Of a long one, only the passages that will be used, end to end."""
    passage_characters = length * _CHARACTERS_PER_TOKEN
    if len(text) <= passage_characters * _MAX_GIVEN_PASSAGES:
        return _tokens(tokenizer, text)
    stride = len(text) // _MAX_GIVEN_PASSAGES
    starts = range(0, stride * _MAX_GIVEN_PASSAGES, stride)
    return torch.cat([_tokens(tokenizer, text[start : start + passage_characters])[:length] for start in starts])


def own_passage_count(length: int) -> int:
    """A model with few positions writes more passages, but at most twice as many."""
    return min(_OWN_PASSAGES * _PASSAGE_TOKENS // length, 2 * _OWN_PASSAGES)


def own_passages(runner: Runner, tokenizer: Any, length: int, report: Progress) -> Iterator[Tensor]:
    """Each is many snippets, end to end. Writing them side by side is several times faster than one long text."""
    if tokenizer is None:
        raise KVPluginsError("Pass the model's tokenizer, so that it can write its own text; or token ids as text=.")
    snippet = min(_SNIPPET_TOKENS, length // 2)
    openings = [_tokens(tokenizer, text) for text in _OPENINGS] + [_asking(tokenizer, text) for text in _QUESTIONS]
    openings = [ids[: snippet // 2] for ids in openings if len(ids)]
    if not openings or max(int(ids.max()) for ids in openings) >= runner.vocabulary:
        raise KVPluginsError("The tokenizer does not fit the model's vocabulary. Use the model's own.")
    # An end of text would cut a snippet short, and other special tokens may ask for an image or a sound.
    banned = [
        *tokenizer.all_special_ids,
        *tokenizer.get_added_vocab().values(),
        *range(len(tokenizer), runner.vocabulary),
    ]
    left = own_passage_count(length)
    while left > 0:
        report("Writing text")
        written = runner.write(openings, snippet, banned)
        mixed = written[torch.randperm(len(written), generator=runner.generator)].flatten()
        whole_passages = max(len(mixed) // length, 1)  # a short rest is dropped, unless it is all there is
        passages = mixed.split(length)[: min(whole_passages, left)]
        left -= len(passages)
        yield from passages


def _tokens(tokenizer: Any, text: str, **options: Any) -> Tensor:
    return torch.tensor(tokenizer(text, verbose=False, **options)["input_ids"], dtype=torch.int64, device="cpu")


def _asking(tokenizer: Any, question: str) -> Tensor:
    """The opening of a chat."""
    if getattr(tokenizer, "chat_template", None):
        with suppress(Exception):  # a template is a program, which may want other fields or roles
            chat = [{"role": "user", "content": question}]
            text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            return _tokens(tokenizer, text, add_special_tokens=False)
    return _tokens(tokenizer, f"User: {question}\nAssistant:")
