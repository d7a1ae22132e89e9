"""What `kvplugins serve` saves, and how it bears a crowd. Needs the `serve` extra."""

import asyncio
import os
import random
import re
import socket
import string
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import openai
import psutil
import tokenizers
import torch
import transformers

from common import MODEL, run

MIB = 2**20
OURS = ("-m", "kvplugins", "serve")
PLAIN = ("-c", "from transformers.cli.transformers import app; app()", "serve")  # its script would look for updates
QUESTIONS = (
    "What is this text about?",
    "Name one person that it mentions.",
    "Which years does it mention?",
    "Give it a title.",
    "Is any place named in it?",
    "Sum it up in one sentence.",
    "Who would want to read it?",
)


class Server(NamedTuple):
    url: str
    pid: int
    log: Path


@contextmanager
def serving(command, options, threads, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*command, *arguments, "--host", "127.0.0.1", "--port", port, "--device", options.device]
    with tempfile.NamedTemporaryFile() as log:
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log, env=environment)
        try:
            while not is_listening(port):
                if process.poll() is not None:
                    sys.exit(f"The server did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.2)
            yield Server(f"http://127.0.0.1:{port}/v1", process.pid, Path(log.name))
        finally:
            process.terminate()
            process.wait()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def first_token(options):
    """the first streamed token of a later question on a document, against plain `transformers serve`"""
    if options.text is None:
        sys.exit("This section needs --text FILE.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(options.text.read_text(encoding="utf-8")[: 20 * options.tokens]).input_ids[: options.tokens]
    document = tokenizer.decode(ids)
    print(f"{len(ids):,} tokens, {options.dtype}, policy {options.policy}")

    def ask(command, questions, *arguments):
        with serving(command, options, options.threads, MODEL, "--dtype", options.dtype, *arguments) as server:
            client = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)
            return [timed_question(client, f"{document}\n\n{question}") for question in questions]

    def report(name, answers):
        seconds, cached = median(seconds for seconds, _ in answers), min(cached for _, cached in answers)
        print(f"{name:44} {seconds:6.3f} s {plain / seconds:5.1f}x sooner, {cached:,} tokens cached", flush=True)

    _, *later = ask(PLAIN, QUESTIONS[:-1])
    plain = median(seconds for seconds, _ in later)
    report("transformers serve, a later question", later)
    with tempfile.TemporaryDirectory() as spill:
        arguments = "--policy", options.policy, "--spill-to", spill
        first, *later = ask(OURS, QUESTIONS[:-1], *arguments)
        report("kvplugins serve, the first question", [first])
        report("kvplugins serve, a later question", later)
        report("kvplugins serve, the first after a restart", ask(OURS, QUESTIONS[-1:], *arguments))


def timed_question(client, text):
    """The seconds until the first text of the reply, and the prompt's cached tokens."""
    create, start, seconds = client.chat.completions.create, time.perf_counter(), None
    for chunk in create(
        model=MODEL,
        messages=[{"role": "user", "content": text}],
        max_tokens=4,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if seconds is None and chunk.choices and chunk.choices[0].delta.content:
            seconds = time.perf_counter() - start
    details = chunk.usage.prompt_tokens_details
    return seconds, details.cached_tokens if details else 0


class Answer(NamedTuple):
    prompt: str
    max_tokens: int
    text: str
    cached_tokens: int


def soak(options):
    """mixed requests from 16 clients, some cancelled, on a tiny random model with a small pool"""
    budget = 2 * MIB
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)  # all that the client says of completions
    with tempfile.TemporaryDirectory() as folder:
        model, tokenizer = save_tiny_model(folder)
        # At debug, the server logs the pool's bytes after every request.
        with serving(OURS, options, 1, folder, "--cache-size", budget, "--log-level", "debug") as server:
            crowd = Crowd(server, folder, tokenizer, options.requests)
            start = time.perf_counter()
            asyncio.run(crowd.run(clients=16))
            seconds, log = time.perf_counter() - start, server.log.read_text()

    answers, sizes = crowd.answers, [int(size.replace(",", "")) for size in re.findall(r"pool: ([\d,]+) bytes", log)]
    cached = sum(answer.cached_tokens for answer in answers) / sum(len(answer.prompt) for answer in answers)
    print(f"{options.requests:,} requests in {seconds:.0f} s: {dict(sorted(crowd.kinds.items()))}")
    print(f"{cached:.0%} of prompt tokens cached; {log.count('Traceback')} errors in the server's log")
    print(f"pool: at most {max(sizes):,} of {budget:,} bytes, in {len(sizes):,} readings")
    print("model's process after each tenth, MiB:", *(f"{size / MIB:.1f}" for size in crowd.resident), flush=True)
    wrong = [answer for answer in answers if answer.text != plain_reply(model, tokenizer, answer)]
    print(f"{len(answers) - len(wrong):,} of {len(answers):,} replies are those of plain generate")
    if wrong or max(sizes) > budget or "Traceback" in log:
        sys.exit("The soak failed.")


def save_tiny_model(folder):
    """A model with a token for each printable character."""
    vocabulary = {char: index for index, char in enumerate(string.printable)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary), max_position_embeddings=8192, initializer_range=0.2, eos_token_id=None, **sizes
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def plain_reply(model, tokenizer, answer):
    ids = tokenizer(answer.prompt, return_tensors="pt").input_ids
    return tokenizer.decode(model.generate(ids, max_new_tokens=answer.max_tokens, do_sample=False)[0, ids.shape[1] :])


def words(choices, shortest, longest):
    return "".join(choices.choices(string.ascii_lowercase + "    ", k=choices.randint(shortest, longest)))


class Crowd:
    """Clients that hold conversations of a few turns on shared documents, under a few salts."""

    def __init__(self, server, model, tokenizer, requests):
        self.client = openai.AsyncOpenAI(base_url=server.url, api_key="none", max_retries=0)
        self.model, self.tokenizer, self.requests = model, tokenizer, requests
        self.documents = [words(random.Random(seed), 50, 400) for seed in range(6)]
        children = psutil.Process(server.pid).children()
        self.model_process = max(children, key=lambda child: child.memory_info().rss)
        self.answers, self.kinds, self.resident = [], Counter(), []

    async def run(self, clients):
        async with self.client:
            await asyncio.gather(*(self.converse(random.Random(f"client {seed}")) for seed in range(clients)))

    async def converse(self, choices):
        messages = []
        while self.kinds.total() < self.requests:
            if not messages or choices.random() < 0.25:
                messages = [{"role": "system", "content": choices.choice(self.documents)}]
                salt = choices.choice([None, None, "a", "b"])
            asked = [*messages, {"role": "user", "content": words(choices, 1, 30)}]
            is_chat, stream, leaves = choices.random() < 0.5, choices.random() < 0.5, choices.random() < 0.1
            self.count("cancelled" if leaves else ("chat" if is_chat else "completion") + " streamed" * stream)
            if leaves:  # while its request waits, or while it runs
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.ask(asked, salt, is_chat, stream, 2000), choices.uniform(0, 0.6))
            else:
                self.answers.append(answer := await self.ask(asked, salt, is_chat, stream, choices.randint(1, 12)))
                messages = [*asked, {"role": "assistant", "content": answer.text}]

    def count(self, kind):
        self.kinds[kind] += 1
        if self.kinds.total() % max(self.requests // 10, 1) == 0:
            self.resident.append(self.model_process.memory_info().rss)

    async def ask(self, messages, salt, is_chat, stream, max_tokens):
        prompt = self.tokenizer.apply_chat_template(messages, tokenize=False)
        request = {"model": self.model, "max_tokens": max_tokens, "extra_body": {"cache_salt": salt}}
        if stream:
            request |= {"stream": True, "stream_options": {"include_usage": True}}
        if is_chat:
            reply = await self.client.chat.completions.create(messages=messages, **request)
        else:
            reply = await self.client.completions.create(prompt=prompt, **request)
        if stream:
            async with reply:
                *chunks, reply = [chunk async for chunk in reply]
            parts = [chunk.choices[0] for chunk in chunks]
            text = "".join((part.delta.content or "") if is_chat else part.text for part in parts)
        else:
            text = reply.choices[0].message.content if is_chat else reply.choices[0].text
        return Answer(prompt, max_tokens, text, reply.usage.prompt_tokens_details.cached_tokens)


def configure(parser):
    parser.add_argument("--text", type=Path, metavar="FILE", help="first_token takes its document from the start")
    parser.add_argument("--tokens", type=int, default=3000, help="the length of the document")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--policy", default="auto", help="for first_token")
    parser.add_argument("--requests", type=int, default=2000, help="for soak")


if __name__ == "__main__":
    run(__doc__, [first_token, soak], configure)
