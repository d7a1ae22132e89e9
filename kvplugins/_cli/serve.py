"""`kvplugins serve`: refuses all that it can before the weights load, then starts the server of `hf/serving/`."""

import errno
import os
import socket
from pathlib import Path
from typing import Any

from kvplugins_cli.commands import ServeOptions

from .._errors import KVPluginsError
from .._pool.folder import Folder
from .._sizes import parse_size
from ..hf import build, compat
from ..hf.serving.settings import PoolSettings
from .loading import check_folder, check_json, checked_load


def options_of_transformers() -> list[Any]:
    """For the parser, which accepts them beside ours."""
    compat.require(compat.SERVE)
    from ..hf.serving import options as their_options  # only now, since an old transformers may lack what it imports

    return their_options.declared()


def run(options: ServeOptions) -> None:
    from ..hf.serving import options as their_options

    model = options.model
    passed_on = options.passed_on
    their_options.check_installed()
    their_options.check(passed_on)
    max_bytes = parse_size(options.cache_size, "--cache-size")
    max_disk_bytes = parse_size(options.disk_size, "--disk-size")
    _check_address(passed_on["host"], passed_on["port"])

    from ..hf.serving import server  # only now, since it fails without the packages that were checked above

    if model.startswith(("/", ".", "~")) and not model.endswith(".gguf"):
        check_folder(model)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        check_json(Path(model, name))
    config = checked_load("config", model, lambda: server.read_config(model, passed_on["trust_remote_code"]))
    if options.policy is not None:
        build.plan(config, options.policy)  # refuses a bad spec
    spill_to = None
    if options.spill_to is not None:
        spill_to = Folder(options.spill_to, max_disk_bytes).path  # refuses a folder that cannot be made or written to
    server.serve(model, config, PoolSettings(options.policy, max_bytes, spill_to, max_disk_bytes), passed_on)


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
