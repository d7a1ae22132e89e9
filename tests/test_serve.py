"""`kvplugins serve`: the real process and the real client, against plain `generate`. A byte of text is a token."""

import inspect
import json
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import openai
import pytest
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.cli.serve import Serve

from kvplugins_cli import main

NEW = 8
LIMIT = 300_000
LOSSY = "kivi(bits=2, residual=300)"  # exact on shorter sequences
PATIENCE = 90  # seconds. Only a test that fails waits so long.
DOCUMENT = "The owner kept a list of every boat that came in, and of its cargo. " * 2  # 136 bytes


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __init__(self, path, process, port, log):
        self.path, self.process, self.port, self.log = path, process, port, log
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key="none",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.model = AutoModelForCausalLM.from_pretrained(path)

    def wait_until(self, condition):
        deadline = time.monotonic() + 3 * PATIENCE
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)

    def is_up(self):
        with suppress(openai.APIConnectionError):
            return bool(self.client.models.list().data)

    def expected(self, prompt):
        """What plain `generate` says with the stock cache."""
        ids = self.tokenizer(prompt, return_tensors="pt").input_ids
        output = self.model.generate(
            ids, max_new_tokens=NEW, do_sample=False, cache_implementation="dynamic", cache_config=None
        )
        return self.tokenizer.decode(output[0, ids.shape[1] :])

    def complete(self, prompt, stream, **extra):
        """Like the next two: the reply, the prompt's tokens, and how many of them were cached."""
        create = partial(self.client.completions.create, model=self.path, max_tokens=NEW, extra_body=extra)
        if stream:
            *chunks, reply = create(prompt=prompt, stream=True, stream_options={"include_usage": True})
            text = "".join(chunk.choices[0].text for chunk in chunks)
        else:
            reply = create(prompt=prompt)
            text = reply.choices[0].text
        return text, reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens

    def chat(self, content, stream, **extra):
        create = partial(self.client.chat.completions.create, model=self.path, max_tokens=NEW, extra_body=extra)
        messages = [{"role": "user", "content": content}]
        if stream:
            *chunks, reply = create(messages=messages, stream=True, stream_options={"include_usage": True})
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        else:
            reply = create(messages=messages)
            text = reply.choices[0].message.content
        return text, reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens

    def respond(self, content, stream, **extra):
        reply = self.client.responses.create(
            model=self.path, input=content, max_output_tokens=NEW, stream=stream, extra_body=extra
        )
        if stream:
            reply = list(reply)[-1].response
        return reply.output_text, reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens

    def post(self, route, **body):
        """The status and the text of the answer."""
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{route}", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def send(self, name, **body):
        """Ask for a completion on a connection that the caller closes. Returns once the server has queued it."""
        connection, content = socket.create_connection(("127.0.0.1", self.port)), json.dumps(body)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nX-Request-Id: {name}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall((head + content).encode())
        self.wait_until(lambda: f"Request {name}:" in self.log.read_text())
        return connection


@contextmanager
def serving(path, log, *options):
    port = free_port()
    command = [sys.executable, "-m", "kvplugins", "serve", path, "--port", port, "--device", "cpu", *options]
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=output,
            stderr=output,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            start_new_session=True,
        )
    try:
        server = Server(path, process, port, log)
        server.wait_until(server.is_up)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())  # pytest shows it on a failure
    assert "Traceback" not in log.read_text()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def model_folder(folder, tmp_path):
    """A model with a long context, which writes only ASCII: a stream would hold back half a character."""
    path = Path(shutil.copytree(folder(), tmp_path / "model"))
    tokenizer = AutoTokenizer.from_pretrained(path)
    others = [token for token in range(256) if not tokenizer.decode([token]).isascii()]
    edit_json(path / "generation_config.json", suppress_tokens=others)
    edit_json(path / "config.json", max_position_embeddings=2 * LIMIT)
    return str(path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # all that the client says of completions
@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("restarts", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_server_and_its_restart(model_folder, tmp_path, monkeypatch, restarts):
    """One test, because a start takes many seconds and pytest-xdist would start a fixture's server in each worker."""
    spill, defaults = tmp_path / "spill", Path(model_folder, "generation_config.json")
    edit_json(defaults, cache_config={"kvplugins": "full"})
    options = "--policy", LOSSY, "--spill-to", spill, "--max-model-len", LIMIT, "--enable-log-requests"
    with serving(model_folder, tmp_path / "first.log", *options) as server:
        assert "Starting the model's process" in server.log.read_text()
        check_every_endpoint_reuses(server)
        check_salts_share_nothing(server)
        check_concurrent_requests_get_their_own_counts(server)
        check_the_policy_runs(server)
        check_refused_requests(server)
        check_the_example_in_the_docs(server, tmp_path, monkeypatch)
        check_leaving_frees_the_model(server)
        server.complete(DOCUMENT + "Who?", False, cache_salt="kept")
        with server.send("endless", prompt="Go on", max_tokens=LIMIT):  # it must not hold up the spill folder
            os.killpg(server.process.pid, signal.SIGINT)  # as Ctrl-C does
            server.process.wait(PATIENCE)
    if not restarts:
        return

    # Without --policy it takes the model's. Under any other, it would not find the first server's prefixes.
    edit_json(defaults, cache_config={"kvplugins": LOSSY})
    options = "--spill-to", spill, "--api-server-count", 2, "--max-model-len", 160
    with serving(model_folder, tmp_path / "second.log", *options) as server:
        prompt = DOCUMENT + "How many?"
        assert server.complete(prompt, True, cache_salt="kept") == (server.expected(prompt), 145, 136)
        assert server.complete(prompt, False, cache_salt="new") == (server.expected(prompt), 145, 0)
        check_the_reply_ends_at_the_limit(server, 160)
        spilled = set(spill.rglob("*"))
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert set(spill.rglob("*")) - spilled


def check_the_example_in_the_docs(server, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "pool.md").read_text()
    example = page.split("```py\n")[1].split("```")[0]
    assert "localhost:8000" in example
    example = example.replace("localhost:8000", f"127.0.0.1:{server.port}")
    (tmp_path / "client.py").write_text(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", server.path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    runpy.run_path(tmp_path / "client.py")


def check_every_endpoint_reuses(server):
    chat_template = "user: {}\nassistant: "
    for ask, template in ((server.complete, "{}"), (server.chat, chat_template), (server.respond, chat_template)):
        shared = template.index("{") + len(DOCUMENT)
        for question, stream, cached in (("Who?", False, 0), ("How many?", True, shared), ("Name one.", False, shared)):
            prompt = template.format(DOCUMENT + question)
            reply = ask(DOCUMENT + question, stream, cache_salt=ask.__name__)
            assert reply == (server.expected(prompt), len(prompt), cached)


def check_salts_share_nothing(server):
    salts = [None, "a", "b" * 256, "a", None]
    cached = [server.complete(f"{DOCUMENT}{turn}?", False, cache_salt=salt)[2] for turn, salt in enumerate(salts)]
    assert cached == [0, 0, 0, 136, 136]


def check_concurrent_requests_get_their_own_counts(server):
    server.complete(DOCUMENT, False, cache_salt="crowd")
    lengths = range(40, 136, 8)

    def ask(length):
        return server.complete(DOCUMENT[:length] + "#", length % 16 == 0, cache_salt="crowd")

    with ThreadPoolExecutor(len(lengths)) as clients:
        replies = list(clients.map(ask, lengths))
    assert replies == [(server.expected(DOCUMENT[:length] + "#"), length + 1, length) for length in lengths]


def check_the_policy_runs(server):
    prompt = "".join(map(str, range(400)))  # 1,090 tokens, most of which are quantized
    assert server.complete(prompt, False)[0] != server.expected(prompt)


def check_refused_requests(server):
    def says(*parts):
        return [{"role": "user", "content": list(parts)}]

    chat, local = "/v1/chat/completions", f"{server.path}/config.json"
    hello = {"messages": says({"type": "text", "text": "Hi"})}
    refused = [
        ("/load_model", {"model": "other"}, "pinned"),
        ("/v1/systemone", {}, "cache policy"),
        ("/v1/audio/transcriptions", {}, "cache policy"),
        ("/v1/completions", {"prompt": ""}, "no tokens"),
        ("/v1/completions", {"prompt": "Hi", "generation_config": '{"max_new_tokens": "9"}'}, "whole number"),
        ("/v1/completions", {"prompt": "x" * LIMIT, "stream": True}, f"at most {LIMIT}"),
        ("/v1/responses", {"input": [{"type": "input_image", "image_url": local}]}, "a file on the server"),
        (chat, {"messages": says({"type": "image_url", "image_url": {"url": local}})}, "a file on the server"),
        (chat, {"messages": says({"type": "video_url", "video_url": {"url": [local]}})}, "a file on the server"),
        (chat, {"messages": says({"type": "input_audio", "input_audio": {"data": local}})}, "a file on the server"),
        (chat, hello | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set 'chat_template'"),
        (chat, hello | {"chat_template_kwargs": {"images": [local]}}, "no variable 'images'"),
    ]
    settings = {
        "cache_implementation": "plugin:full",
        "cache_config": {"kvplugins": "full"},
        "use_cache": False,
        "custom_generate": server.path,
        "salt": "a",
    }
    for route, body in {chat: hello, "/v1/completions": {"prompt": "Hi"}, "/v1/responses": {"input": "Hi"}}.items():
        refused.append((route, body | {"model": str(Path(server.path).parent)}, "pinned"))
        for salt in ("", 1, "x" * 257, "\ud800"):
            refused.append((route, body | {"cache_salt": salt}, "cache_salt must be"))
        for config in ("[]", "{", {"top_k": 1}):
            refused.append((route, body | {"generation_config": config}, "holds a JSON object"))
        for name, value in settings.items():
            refused.append((route, body | {"generation_config": json.dumps({name: value})}, f"cannot set '{name}'"))
    for route, body, cause in refused:
        status, text = server.post(route, **body)
        assert status == 400 and cause in text, (route, cause)

    # What is next to these still passes. A model without vision skips the picture.
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    config = transformers.GenerationConfig(do_sample=True, top_k=1, use_cache=True).to_json_string()
    extra = {"generation_config": config, "chat_template_kwargs": {"enable_thinking": False}}
    reply = server.chat([{"type": "text", "text": "Hi"}, picture], False, **extra)
    assert reply[0] == server.expected("user: Hi\nassistant: ")


def check_leaving_frees_the_model(server):
    """Each of these would keep the model for many minutes, and it runs one request at a time."""
    decoding = {"prompt": "Go on", "max_tokens": LIMIT}
    reading = {"prompt": "x" * (LIMIT - 1), "max_tokens": 1}
    for stream, body in ((False, decoding), (True, decoding), (False, reading), (True, reading)):
        name = f"leaver-{stream}-{body['max_tokens']}"
        with server.send(name, stream=stream, **body), server.send(f"{name}-queued", stream=stream, **decoding):
            time.sleep(0.3)  # for the model to begin
        assert server.complete(DOCUMENT, False)[0] == server.expected(DOCUMENT)


def check_the_reply_ends_at_the_limit(server, limit):
    reply = server.client.completions.create(model=server.path, prompt="x" * (limit - 3), max_tokens=50)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


@pytest.fixture
def refusal(folder, tmp_path, monkeypatch, capsys):
    """Runs the command on a model that has no weights to load, and returns its one line of error."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder(), "model", ignore=shutil.ignore_patterns("*.safetensors"))

    def call(*options, model="model", port=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main(["serve", "--port", str(port), model, *options])
        (line,) = capsys.readouterr().err.splitlines()
        assert stopped.value.code == 2
        return line

    return call


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--continuous-batching", "paged cache"),
        ("--cb-block-size 16", "--cb-block-size cannot work"),
        ("--no-cb-use-cuda-graph", "--cb-use-cuda-graph cannot work"),
        ("--compile", "static cache"),
        ("--decision-config labels.json", "ignore the policy"),
        ("--model-timeout 5", "never unloaded"),
        ("--policy kivy", "Did you mean 'kivi'"),
        ("--cache-size lots", "--cache-size"),
        ("--disk-size -1", "--disk-size"),
        ("--spill-to model/config.json/spill", "Cannot spill to"),
        ("--dtype float33", "float33"),
        ("--log-level loud", "--log-level"),
        ("--api-server-count 0", "1 or more"),
        ("--max-model-len 257", "longer than the model's context (256)"),
        ("--chat-template-kwargs {", "--chat-template-kwargs"),
        ("--dtype float32 --dtype float16", "takes one value"),
    ],
)
def test_options_are_refused_before_the_model_loads(refusal, options, cause):
    assert cause in refusal(*options.split())


def test_a_port_or_a_model_that_cannot_be_had(refusal):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "already in use" in refusal(port=busy.getsockname()[1])
    assert "65535" in refusal(port=65536)
    assert "There is no folder" in refusal(model="./missing")


def test_the_extra_is_named_if_it_is_missing(refusal, monkeypatch):
    monkeypatch.setattr("kvplugins.hf.serving.options.is_serve_available", lambda: False)
    line = refusal()
    assert "kvplugins[serve]" in line and "pip install accelerate fastapi" in line


def test_help_names_only_options_that_exist(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--port", "1", "--help"])
    text = re.sub(r"-\n +", "-", capsys.readouterr().out)  # a line may break at a hyphen
    ours = {"--policy", "--cache-size", "--spill-to", "--disk-size", "--help"}
    theirs = {f"--{name.replace('_', '-')}" for name in inspect.signature(Serve).parameters}
    assert ours < set(re.findall(r"--[a-z-]+", text)) < ours | theirs
    assert "transformers serve --help" in " ".join(text.split())
