"""What a pool saves and costs."""

import itertools
import random
import time
from functools import partial
from pathlib import Path
from statistics import median, quantiles

import torch
import transformers

import kvplugins
from common import MODEL, load, run
from kvplugins._pool.tree import key_of
from kvplugins._tools.measure import seconds

DOCUMENT_TOKENS = 3000
TOPICS = ["people", "places", "dates", "numbers", "titles", "events", "quotations", "reviews"]
QUESTIONS = [
    "List the {} that the text mentions.",
    "Which of those {} matters most, and why?",
    "Say in one sentence what the text tells about its {}.",
    "Are any {} missing from it?",
    "Thank you. Now sum up our talk about {}.",
]
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "max_position_embeddings": 8192}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 49152}
CANNOT_CROP = {  # how many tokens are computed does not depend on the weights
    "qwen3_5_text": {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "gemma3_text": {"sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"] * 2},
}


def small_model(name, **changes):
    config = transformers.AutoConfig.for_model(name, **SMALL | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def document(options, tokenizer):
    if options.text is None:
        raise SystemExit("This section needs --text, a file of at least 3,000 tokens.")
    return tokenizer.decode(tokenizer(options.text.read_text()[:50_000], verbose=False).input_ids[:DOCUMENT_TOKENS])


def chat_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def interleave(model, spec, tokenizer, text):
    """Return the pool, the tokens that it computed, and the distinct ones among all that the model was to see."""
    pool, computed, distinct = kvplugins.Pool(model, spec), [], {}
    chats = {topic: [{"role": "system", "content": text}] for topic in TOPICS}
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: computed.append(args[0].numel())):
        for question, topic in itertools.product(QUESTIONS, TOPICS):
            chats[topic].append({"role": "user", "content": question.format(topic)})
            ids = chat_ids(tokenizer, chats[topic]).to(model.device)
            output = pool.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=24, do_sample=False)[0]
            reply = tokenizer.decode(output[ids.shape[1] :], skip_special_tokens=True)
            chats[topic].append({"role": "assistant", "content": reply})
            node = 0
            for token in output[:-1].tolist():  # a plain trie
                node = distinct.setdefault((node, token), len(distinct) + 1)
    return pool, sum(computed), len(distinct)


def chats(options):
    """8 interleaved chats of 5 turns on one document: tokens computed and bytes kept, over the distinct tokens'."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(MODEL), load(torch.float32, options.device)
    text = document(options, tokenizer)
    token_bytes = sum(
        x.keys.nbytes + x.values.nbytes for x in model(torch.tensor([[1]], device=model.device)).cache.layers
    )
    for spec in ("auto", "kivi"):
        pool, computed, distinct = interleave(model, spec, tokenizer, text)
        kept = f"{pool.nbytes / 2**20:.0f} MiB: {pool.nbytes / token_bytes / distinct:.3f}x"
        print(f"{spec:14} {computed:,} tokens for {distinct:,}: {computed / distinct:.3f}x; {kept}")
    for name, changes in CANNOT_CROP.items():
        _, computed, distinct = interleave(small_model(name, **changes), "auto", tokenizer, text)
        print(f"{name:14} {computed:,} tokens for {distinct:,}: {computed / distinct:.3f}x")


def miss(options):
    """A prompt that the pool has not seen, with 16 new tokens, against no pool. Short rounds average out more noise."""
    tokenizer, whole = transformers.AutoTokenizer.from_pretrained(MODEL), load(torch.float32, options.device)
    cut = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, num_hidden_layers=3)
    ids = chat_ids(tokenizer, [{"role": "user", "content": document(options, tokenizer)}]).to(whole.device)
    for model, spec, prompt, rounds in [
        (whole, "auto", ids, 6),
        (whole, "auto", ids[:, -100:], 20),
        (cut.to(whole.device), "auto", ids, 40),
        (cut, "kivi", ids, 40),
    ]:
        pool, ratios, own_shares = kvplugins.Pool(model, spec), [], []
        same = {"input_ids": prompt, "min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False}
        calls = {
            "pool": partial(pool.generate, **same),
            "plain": partial(model.generate, **same, cache_implementation=f"plugin:{spec}"),
        }
        for number in range(rounds):
            pool._holdings.clear()
            times = {name: timed(model, calls[name]) for name in sorted(calls, reverse=number % 2)}
            (ours, our_rest), (plain, plain_rest) = times["pool"], times["plain"]
            ratios.append(ours / plain)
            own_shares.append((our_rest - plain_rest) / plain)
        low, middle, high = quantiles(ratios, n=4)
        print(
            f"{model.config.num_hidden_layers:2} layers, {spec}, {prompt.shape[1]:5,} tokens: {middle:.3f}x "
            f"(quartiles {low:.2f}, {high:.2f}); outside forward passes {median(own_shares):+.1%}"
        )


def timed(model, call):
    """The seconds of a call, and those of them that it spends outside the model's forward passes."""
    marks = []

    def mark(*_):
        marks.append(time.perf_counter())

    with model.register_forward_pre_hook(mark), model.register_forward_hook(mark):
        total = seconds(model.device, call)
    return total, total - sum(marks[1::2]) + sum(marks[::2])


def lookup(options):
    """Finding the best prefix as the pool grows: 100 documents of 3,000 tokens, with up to 100 questions each."""
    model, chance = (
        small_model("llama", num_hidden_layers=1, vocab_size=1000, max_position_embeddings=2**15),
        random.Random(0),
    )
    pool, documents = kvplugins.Pool(model), torch.randint(1000, (100, 1, DOCUMENT_TOKENS))
    shelf, realm = pool._holdings._shelf, pool._makers.current().realm(None, is_long=False)

    def ask(number, tokens=12):
        return torch.cat([documents[number % 100], torch.randint(1000, (1, tokens))], 1)

    def microseconds(ids):
        start = time.perf_counter()
        match = shelf.match(realm, key_of(ids), ids.shape[1] - 1)
        elapsed = time.perf_counter() - start
        assert match.length >= min(ids.shape[1] - 1, DOCUMENT_TOKENS)
        return 1e6 * elapsed

    for size in (100, 1000, 10_000):
        calls = [seconds(model.device, pool.logits, ask(number)) for number in range(pool.stats.calls, size)]
        prompts = {300: lambda n: ask(n)[:, :300], 3012: ask, 30_000: lambda n: ask(n, 27_000)}
        found = {
            length: median(microseconds(make(chance.randrange(100))) for _ in range(300))
            for length, make in prompts.items()
        }
        lookups = ", ".join(f"{us:.0f} µs for {length:,} tokens" for length, us in found.items())
        print(f"{pool.stats.entries:6,} prefixes: {lookups}; the whole call {1e3 * median(calls[-50:]):.1f} ms")


def picture(options):
    """The first token of a second question to SmolVLM-256M on one picture, against no pool."""
    from PIL import Image

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).to(options.device)
    processor = transformers.AutoProcessor.from_pretrained(name)
    image = Image.effect_mandelbrot((640, 480), (-2, -1.2, 1, 1.2), 50).convert("RGB")

    def inputs(text):
        content = [{"type": "image"}, {"type": "text", "text": text}]
        chat = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        return processor(text=chat, images=[image], return_tensors="pt").to(model.device)

    pool, second = kvplugins.Pool(model), inputs("Which colours does it have?")
    pool.logits(**inputs("What is this?"))
    plain = seconds(model.device, lambda: model.generate(**second, max_new_tokens=1))
    pooled = seconds(model.device, lambda: pool.generate(**second, max_new_tokens=1))
    print(
        f"{pool.reused} of {second.input_ids.shape[1]} reused; {pooled:.2f} s for {plain:.1f} s: {plain / pooled:.0f}x"
    )


if __name__ == "__main__":
    run(__doc__, [chats, miss, lookup, picture], lambda parser: parser.add_argument("--text", type=Path))
