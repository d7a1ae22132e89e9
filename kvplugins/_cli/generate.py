"""`kvplugins generate`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer
from transformers import TextStreamer

from .._errors import KVPluginsError
from .._session.arguments import checked_tokens
from .._session.session import Session
from .._spec import PREFIX
from .._tools.text import read_text
from ..hf import build, compat
from ..hf.asked import Asked, default_of
from .loading import Device, Dtype, Model, check_length, load_config, load_model, load_tokenizer, token_count
from .terminal import show, size, tell


class _Streamer(TextStreamer):
    """Prints the reply as it comes, and notes when each token came."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        if not self.next_tokens_are_prompt:
            self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        show(text, end="\n" if stream_end else "")


def generate(
    model: Model,
    policy: Annotated[
        str | None,
        typer.Option("--policy", "-p", metavar="SPEC", help="Else the session's, the model's or auto."),
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="The prompt. It follows the file, if both are given.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="A text file that starts the prompt.")] = None,
    session: Annotated[
        Path | None, typer.Option(help="A file that keeps the computed prompt between runs. Made if it is missing.")
    ] = None,
    max_new_tokens: Annotated[int, token_count("--max-new-tokens", "The longest reply.")] = 64,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a user message in the chat template.")
    ] = False,
    dtype: Dtype = "auto",
    device: Device = "cpu",
) -> None:
    """Stream a greedy continuation, then report the cache's bytes and tokens/s."""
    text = (read_text(prompt_file, tell) if prompt_file else "") + (prompt or "")
    if not text:
        raise KVPluginsError("The prompt is empty. Give --prompt, --prompt-file or both.")
    if session and (session.is_dir() or not session.parent.is_dir()):
        raise KVPluginsError(f"--session needs a file in an existing folder, which {str(session)!r} is not.")
    config = load_config(model)
    spec = build.plan(config, policy or "auto").spec
    tokenizer = load_tokenizer(model)
    ids = _tokenize(tokenizer, text, chat)
    check_length(config, ids.shape[1] + max_new_tokens, "Shorten the prompt, or lower --max-new-tokens.")
    loaded = load_model(model, config, dtype, device)

    streamer, (ids, mask) = _Streamer(tokenizer), checked_tokens(loaded, ids, None)
    options = {"attention_mask": mask, "max_new_tokens": max_new_tokens, "streamer": streamer}
    options |= {"do_sample": False, "num_beams": 1}
    asked = (None if policy else default_of(loaded)) or Asked(PREFIX + spec)
    holder: Any = _open(session, loaded, asked, policy and spec) if session else None
    if asked.is_default and not (session and session.exists()):
        tell(f"Using the model's default, {asked.spec}")
    tell(f"Reading {ids.shape[1]:,} prompt tokens")
    start = time.perf_counter()
    if session:
        holder.generate(ids, **options)
        holder.save(session)
        tell(f"Session: reused {holder.reused:,} of {ids.shape[1]:,} prompt tokens; saved to {session}")
    else:
        options |= {"cache_implementation": asked.spec, "cache_config": asked.options}
        holder = loaded.generate(ids, return_dict_in_generate=True, **options).get(compat.CACHE)

    times, stored = streamer.times, "the model's own state"
    if hasattr(holder, "nbytes"):
        stored = f"{size(holder.nbytes)} ({holder.nbytes:,} bytes) in memory"
        stored += f", {size(holder.disk_nbytes)} on disk" if holder.disk_nbytes else ""
    rate = f", then {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if len(times) > 1 else ""
    show(f"\nCache: {stored}. {len(times)} new tokens: the first after {times[0] - start:.2f} s{rate}.")


def _tokenize(tokenizer: Any, text: str, chat: bool) -> Any:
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


def _open(path: Path, model: Any, asked: Asked, spec: str | None) -> Session:
    if not path.exists():
        return Session(model, asked.spec, **asked.options)
    session = Session.load(path, model)
    if spec and spec != session.plan.spec:
        raise KVPluginsError(
            f"{str(path)!r} was saved with the policy {session.plan.spec}, not {spec}. "
            "Drop --policy, or name another file."
        )
    return session
