"""`kvplugins generate`: streams a reply, from a new cache or from a saved session, and reports size and speed."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import TextStreamer

from kvplugins_cli.commands import GenerateOptions
from kvplugins_cli.messages import tell

from .._errors import KVPluginsError
from .._session.arguments import checked_tokens
from .._session.session import Session
from .._spec import PREFIX
from .._tools.text import read_text
from ..hf import build, compat
from ..hf.asked import Asked, default_of
from .loading import check_length, load_config, load_model, load_tokenizer
from .progress import counting_tokens, showing_progress
from .terminal import show, size


def run(options: GenerateOptions) -> None:
    text = _prompt_text(options)
    path = options.session
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise KVPluginsError(f"--session needs a file in an existing folder, which {str(path)!r} is not.")
    config = load_config(options.model)
    spec = build.plan(config, options.policy or "auto").spec
    tokenizer = load_tokenizer(options.model)
    ids = _tokenize(tokenizer, text, options.chat)
    check_length(config, ids.shape[1] + options.max_new_tokens, "Shorten the prompt, or lower --max-new-tokens.")
    model = load_model(options.model, config, options.dtype, options.device)
    ids, mask = checked_tokens(model, ids, None)

    session = None
    if path and path.exists():
        session = _load_session(path, model, spec if options.policy else None)
    else:
        asked = Asked(PREFIX + spec) if options.policy else _models_default(model)
        if path:
            session = Session(model, asked.spec, **asked.options)

    with ExitStack() as reading:  # the first new token ends it, so that the reply has the terminal to itself
        progress = reading.enter_context(showing_progress())
        reading.enter_context(counting_tokens(model, progress, ids.numel()))
        progress.stage(f"Reading {ids.shape[1]:,} prompt tokens")
        streamer = _Streamer(tokenizer, on_first_token=reading.close)
        settings = {
            "attention_mask": mask,
            "max_new_tokens": options.max_new_tokens,
            "streamer": streamer,
            "do_sample": False,
            "num_beams": 1,
        }
        if session is None:
            settings |= {"cache_implementation": asked.spec, "cache_config": asked.options}
            output = model.generate(ids, return_dict_in_generate=True, **settings)
            memory = _memory(output.get(compat.CACHE))
        else:
            session.generate(ids, **settings)
            memory = _memory(session)
    if path and session is not None:
        with showing_progress() as progress:
            progress.stage(f"Saving {path}")
            session.save(path)
        tell(f"Session: reused {session.reused:,} of {ids.shape[1]:,} prompt tokens; saved to {path}")
    show(f"\nCache: {memory}. {streamer.speed()}.")


def _prompt_text(options: GenerateOptions) -> str:
    text = read_text(options.prompt_file, tell) if options.prompt_file else ""
    if options.prompt:
        text += options.prompt
    if not text:
        raise KVPluginsError("The prompt is empty. Give --prompt, --prompt-file or both.")
    return text


def _tokenize(tokenizer: Any, text: str, chat: bool) -> Tensor:
    # Python reads an argument's invalid bytes as surrogates.
    if not text.isascii() and any("\ud800" <= char <= "\udfff" for char in text):
        raise KVPluginsError("--prompt is not valid UTF-8. Check the terminal's encoding, or use --prompt-file.")
    if chat:
        if not tokenizer.chat_template:
            raise KVPluginsError("This model has no chat template. Drop --chat.")
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
    ids = tokenizer(text, add_special_tokens=not chat, return_tensors="pt", verbose=False).input_ids
    if not ids.numel():
        raise KVPluginsError("The prompt has no tokens. Give some text.")
    return ids


def _models_default(model: Any) -> Asked:
    """The spec in the model's own files, or else `auto`."""
    default = default_of(model)
    if default is None:
        return Asked(PREFIX + "auto")
    tell(f"Using the model's default, {default.spec}")
    return default


def _load_session(path: Path, model: Any, given_spec: str | None) -> Session:
    with showing_progress() as progress:
        progress.stage(f"Loading {path}")
        session = Session.load(path, model)
    if given_spec and given_spec != session.plan.spec:
        raise KVPluginsError(
            f"{str(path)!r} was saved with the policy {session.plan.spec}, not {given_spec}. "
            "Drop --policy, or name another file."
        )
    return session


def _memory(cache_or_session: Any) -> str:
    if not hasattr(cache_or_session, "nbytes"):
        return "the model's own state"
    text = f"{size(cache_or_session.nbytes)} ({cache_or_session.nbytes:,} bytes) in memory"
    if cache_or_session.disk_nbytes:
        text += f", {size(cache_or_session.disk_nbytes)} on disk"
    return text


class _Streamer(TextStreamer):
    """Prints the reply as it comes, and notes when each token came."""

    def __init__(self, tokenizer: Any, on_first_token: Callable[[], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._on_first_token = on_first_token
        self._start = time.perf_counter()
        self._times: list[float] = []

    def put(self, value: Any) -> None:
        if not self.next_tokens_are_prompt:
            if not self._times:
                self._on_first_token()
            self._times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        show(text, end="\n" if stream_end else "")

    def speed(self) -> str:
        count, first, last = len(self._times), self._times[0], self._times[-1]
        text = f"{count} new tokens: the first after {first - self._start:.2f} s"
        if count > 1:
            text += f", then {(count - 1) / (last - first):.1f} tokens/s"
        return text
