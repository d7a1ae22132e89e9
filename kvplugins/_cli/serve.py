"""`kvplugins serve`. It imports the server only when it runs, so that the other commands need none."""

import errno
import os
import socket
from pathlib import Path
from typing import Annotated, Any

import typer

from .._errors import KVPluginsError
from .._pool.folder import Folder
from .._sizes import parse_size
from ..hf import build
from .loading import Model, check_folder, check_json, checked_load
from .repeats import Command

_PASSED_ON = "options of transformers serve"  # a key of the context's `meta`


class ServeCommand(Command):
    """Has the options of `transformers serve` after our own, and hands their values over in `context.meta`."""

    _their_names: tuple[str, ...] = ()

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from ..hf.serving import options

        if not self._their_names:
            theirs = options.declared()
            self._their_names = tuple(option.name for option in theirs)
            self.params = [*self.params, *theirs]
        rest = super().parse_args(ctx, args)
        ctx.meta[_PASSED_ON] = {name: ctx.params.pop(name) for name in self._their_names}
        return rest


def serve(
    context: typer.Context,
    model: Model,
    policy: Annotated[
        str | None, typer.Option("--policy", "-p", metavar="SPEC", help="Else the model's, or auto.")
    ] = None,
    cache_size: Annotated[str, typer.Option(metavar="SIZE", help="Memory for the prefixes that are kept.")] = "2GiB",
    spill_to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keeps what leaves memory, also across restarts.")
    ] = None,
    disk_size: Annotated[str, typer.Option(metavar="SIZE", help="The most that --spill-to holds.")] = "16GiB",
) -> None:
    """Serve a model through the OpenAI API, and reuse every prefix.

    This is `transformers serve` with a pool attached. The options from --attn-implementation on are that command's.
    It has more, which are refused here: those for continuous batching, compiling, decisions and unloading.
    """
    from ..hf.serving import options

    passed_on = context.meta[_PASSED_ON]
    options.check_installed()
    options.check(passed_on)
    max_bytes, max_disk_bytes = parse_size(cache_size, "--cache-size"), parse_size(disk_size, "--disk-size")
    _check_address(passed_on["host"], passed_on["port"])

    from ..hf.serving import server  # only now, since it fails without the extra
    from ..hf.serving.settings import PoolSettings

    if model.startswith(("/", ".", "~")) and not model.endswith(".gguf"):
        check_folder(model)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        check_json(Path(model, name))
    config = checked_load("config", model, lambda name, **_: server.read_config(name, passed_on["trust_remote_code"]))
    if policy is not None:
        build.plan(config, policy)  # a bad spec is refused before the weights load
    if spill_to is not None:
        spill_to = Folder(spill_to, max_disk_bytes).path  # and so is a folder that cannot be made or written to
    server.serve(model, config, PoolSettings(policy, max_bytes, spill_to, max_disk_bytes), passed_on)


def _check_address(host: str, port: int) -> None:
    """The server would find a busy port only after the model has loaded."""
    if not 0 <= port <= 65535:
        raise KVPluginsError(f"--port must be from 0 to 65535, not {port}.")
    try:
        addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise KVPluginsError(f"--host {host!r} is not an address: {error}. Give one of this machine's.") from error
    is_ours = False
    for family, *_, address in addresses:
        try:
            socket.create_server(address, family=family).close()
        except OSError as error:
            # localhost also names an IPv6 address, which many machines lack.
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                reason = os.strerror(error.errno or 0)
                raise KVPluginsError(f"Cannot listen on {host}:{port}: {reason}. Choose another --port.") from error
        else:
            is_ours = True
    if not is_ours:
        raise KVPluginsError(f"--host {host!r} is not an address of this machine. Drop it, or give one that is.")
