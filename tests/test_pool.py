import copy
import gc
import itertools
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers

import kvplugins
from kvplugins._pool import holdings
from kvplugins._pool.tree import Tree, key_of
from kvplugins._sizes import parse_size
from models import KINDS, SMALL_KIVI, build, close, generate, long_rope_model, tiny, tokens

GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
TOKEN_BYTES = kvplugins.plan(tiny("llama")).nbytes(10**6) // 10**6  # with the usual spare room


def join(*parts):
    return torch.cat(parts, 1)


def question(number, length=6):
    """Each starts with a token of its own."""
    return join(torch.tensor([[100 + number]]), tokens(length - 1, seed=1000 + number))


def fresh(model, ids):
    return model(ids, use_cache=False).logits[:, -1]


def pad(rows):
    width = max(row.shape[1] for row in rows)
    ids = torch.cat([torch.nn.functional.pad(row, (width - row.shape[1], 0)) for row in rows])
    return ids, (ids != 0).long()


def long_model(name):
    return tiny(name, max_position_embeddings=4096)


@pytest.mark.parametrize("name", [*KINDS.values(), "mamba", "zamba", "dory", "gpt2", "rwkv", "xlstm", "minimax"])
def test_alternating_chats_keep_their_prefixes_and_share_their_document(name, fed):
    model, document = tiny(name), tokens(20)
    pool, chats, shapes = kvplugins.Pool(model), [document] * 3, fed(model)
    for turn, chat in itertools.product(range(2), range(3)):
        ids = join(chats[chat], question(3 * turn + chat))
        shapes.clear()
        output = generate(pool, ids, new=3)
        assert sum(length for _, length in shapes) == ids.shape[1] - pool.reused + 2
        if turn or chat == 2:  # the second chat has shown where prompts branch
            assert pool.reused == (28 if turn else 20)
        close(output.logits[:, 0], fresh(model, ids), 5e-4)
        close(output.logits[:, 2], fresh(model, output.sequences[:, :-1]), 5e-4)
        chats[chat] = output.sequences
    assert (pool.stats.calls, pool.stats.prompt_tokens, pool.stats.unserved) == (6, 3 * 26 + 3 * 35, {})


@pytest.mark.parametrize("name", ["gemma3_text", "falcon_h1"])
def test_the_second_question_on_a_long_document_finds_a_checkpoint_near_its_end(name):
    model, document = long_model(name), tokens(700)
    pool = kvplugins.Pool(model)
    for number, reused in enumerate([0, 705 - 64, 700]):
        ids = join(document, question(number))
        close(pool.logits(ids), fresh(model, ids), 5e-4)
        assert pool.reused == reused


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])  # latent attention joins its tokens into one tensor
def test_chats_hold_one_copy_of_their_document(name):
    model, document = long_model(name), tokens(600)
    pool, chats = kvplugins.Pool(model), [document] * 4
    for turn, chat in itertools.product(range(3), range(4)):
        chats[chat] = pool.generate(join(chats[chat], question(4 * turn + chat, 20)), max_new_tokens=6, **GREEDY)
    close(pool.logits(chats[2]), fresh(model, chats[2]), 5e-4)
    stock = model(document).cache
    token_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in stock.layers) / 600
    assert 1 < pool.nbytes / (token_bytes * (600 + 12 * 25)) < 1.2


def test_the_least_recently_used_goes_first():
    model = long_model("llama")
    pool = kvplugins.Pool(model, max_bytes=750 * TOKEN_BYTES)
    a, b, c, d = (join(tokens(2), question(number, 200)) for number in range(4))  # all begin alike
    for ids in (a, b, c, a, d):
        pool.logits(ids)
        assert 0 < pool.nbytes <= 750 * TOKEN_BYTES
    for ids, reused in [(a, 201), (c, 201), (d, 201), (b, 2)]:
        close(pool.logits(ids), fresh(model, ids))
        assert pool.reused == reused


def test_a_prompt_larger_than_the_budget_runs_and_pushes_nothing_out():
    model = long_model("llama")
    pool = kvplugins.Pool(model, max_bytes=100 * TOKEN_BYTES)
    pool.logits(question(0, 30))
    before, large = pool.nbytes, question(1, 300)
    assert generate(pool, large).sequences.equal(generate(model, large).sequences)
    assert pool.nbytes == before and pool.stats.dropped > 0
    pool.logits(question(0, 30))
    assert pool.reused == 29


def test_an_entry_in_use_stays():
    model = long_model("llama")
    pool, document = kvplugins.Pool(model, max_bytes=300 * TOKEN_BYTES), tokens(200)
    pool.logits(document)
    reused = []

    def crowd_in(ids, scores):
        pool.logits(question(1, 200))
        pool.logits(document)
        reused.append(pool.reused)
        return scores

    pool.generate(join(document, question(0)), max_new_tokens=1, logits_processor=[crowd_in])
    assert reused == [199]


def test_what_is_dropped_or_cleared_is_freed():
    pool = kvplugins.Pool(tiny("falcon_h1"))
    pool.logits(tokens(30))
    caches = [weakref.ref(entry.prefix.cache) for entry in pool._holdings._shelf.entries]
    pool.clear()
    gc.collect()
    assert [cache() for cache in caches] == [None] and pool.nbytes == 0 == pool.stats.entries
    pool.logits(tokens(30))
    assert pool.reused == 0


def test_salts_share_nothing():
    pool = kvplugins.Pool(tiny("llama"))
    for reused, salt in itertools.product([0, 19], [None, "", "a", "b", "null"]):
        pool.logits(tokens(20), salt=salt)
        assert pool.reused == reused
    for salt, reused in [("c", 0), ("a", 19)]:
        pool.generate(tokens(20), transformers.GenerationConfig(max_new_tokens=1, salt=salt))
        assert pool.reused == reused


def test_virtual_tokens_that_come_after_the_pool():
    peft = pytest.importorskip("peft")
    pool = kvplugins.Pool(base := build("llama"))
    model = peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    expected = generate(model, tokens(20)).logits
    with pool.attach():
        for _ in range(2):
            close(generate(model, tokens(20)).logits, expected)
    assert pool.stats.unserved == {"PEFT's virtual tokens": 2}


def test_both_adapters_keep_their_prefixes():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model, ids = peft.get_peft_model(build("llama"), config, "a"), tokens(20)
    model.add_adapter("b", config)
    model.eval()
    expected = {}
    for adapter in "ab":
        model.set_adapter(adapter)
        expected[adapter] = generate(model, ids).logits
    pool = kvplugins.Pool(model)
    with pool.attach():
        for adapter, reused in [("a", 0), ("b", 0), ("a", 19), ("b", 19)]:
            model.set_adapter(adapter)
            close(generate(model, ids).logits, expected[adapter])
            assert pool.reused == reused
        close(generate(model, ids, adapter_names=["a"]).logits, expected["a"])
        close(generate(model, ids).logits, expected["b"])
    assert pool.stats.unserved == {"adapter_names": 1}


def test_keys_from_a_model_that_changed_during_the_call_are_not_kept():
    model, ids = build("llama"), tokens(12)
    pool, weight = kvplugins.Pool(model), model.model.layers[0].self_attn.v_proj.weight
    flip = lambda ids, scores: (weight.neg_(), scores)[1]  # noqa: E731
    reply = pool.generate(ids, max_new_tokens=4, logits_processor=[flip], **GREEDY)  # it ends as it began
    close(pool.logits(reply), fresh(model, reply))


SCORES = ["snapkv(keep=0.5, window=4)", "h2o(budget=12)", "tova(budget=12)", "knorm(keep=0.5)"]


@pytest.mark.thorough_if(when=lambda name, spec: name != "llama" and spec in SCORES)
@pytest.mark.parametrize("spec", [*SCORES, f"snapkv(budget=16, window=4)+{SMALL_KIVI}"])
@pytest.mark.parametrize("name", ["llama", "falcon_h1"])
def test_under_a_score_every_question_gets_the_answer_of_plain_generate(name, spec):
    model, document = tiny(name), tokens(40)
    pool = kvplugins.Pool(model, spec)
    pool.logits(document)
    for number in range(3):
        ids = join(document, question(number))
        output = generate(pool, ids)
        assert pool.reused >= 39
        close(output.logits, generate(model, ids, spec).logits, 2e-3)
    follow_up = join(output.sequences, question(4))
    close(generate(pool, follow_up).logits, generate(model, follow_up, spec).logits, 2e-3)
    assert pool.reused == 45


def test_many_questions_do_not_wear_out_the_last_block_of_a_document():
    model, document = tiny("llama"), tokens(44)
    pool = kvplugins.Pool(model, "kivi(bits=2, group_size=8, residual=8)")
    answers = []
    for number in range(1, 9):
        pool.logits(join(document, question(number, 30)))
        if number in (2, 8):
            answers.append(pool.logits(join(document, question(20, 1))))
    assert answers[0].equal(answers[1])


def test_long_and_short_rotations_are_kept_apart():
    model, ids = long_rope_model(), tokens(20)
    pool = kvplugins.Pool(model)
    for length, reused in [(10, 0), (16, 0), (11, 10), (20, 16), (12, 11), (13, 0)]:
        close(pool.logits(ids[:, :length]), fresh(model, ids[:, :length]))
        assert pool.reused == reused


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        *((name, "auto") for name in ("llama", "gemma3_text", "llama4_text", "gemma4_text", "deepseek_v3", "gpt2")),
        *((name, "auto") for name in ("falcon_h1", "qwen3_5_text", "mamba", "rwkv")),
        *(("llama", spec) for spec in (SMALL_KIVI, "static(max_length=64)", "offloaded")),
    ],
)
def test_each_row_of_a_padded_batch_continues_its_own_prefix(name, spec):
    model, documents = tiny(name), [question(0, 24), question(1, 5), question(2, 14)]
    pool = kvplugins.Pool(model, spec)
    for document in documents:
        pool.logits(document)
    rows = [join(document, question(3, 4)) for document in documents]
    ids, mask = pad(rows)
    output = generate(pool, ids, mask=mask, new=3)
    assert pool.reused == 24 + 5 + 14
    for row, alone in enumerate(rows):
        whole = join(alone, output.sequences[row : row + 1, -3:-1])
        close(output.logits[row, 0], fresh(model, alone)[0], 0.1 if spec == SMALL_KIVI else 5e-4)
        close(output.logits[row, 2], fresh(model, whole)[0], 0.1 if spec == SMALL_KIVI else 5e-4)


def test_a_padded_batch_keeps_each_rows_sinks():
    model, spec = tiny("llama"), "sliding(window=6, sinks=2)"
    ids, mask = pad([question(0, 24), question(1, 5), question(2, 14)])
    output = generate(kvplugins.Pool(model, spec), ids, mask=mask)
    for row in range(3):
        alone = generate(kvplugins.Session(model, spec), ids[row : row + 1, mask[row] == 1])
        close(output.logits[row], alone.logits[0])


@pytest.mark.parametrize(("name", "spec"), [("deepseek_v4", "auto"), ("minimax", "auto"), ("llama", SCORES[1])])
def test_rows_of_equal_length_are_served_where_padded_ones_are_not(name, spec):
    model, ids = tiny(name), tokens(20, rows=2)
    pool = kvplugins.Pool(model, spec)
    for reused in (0, 38):
        close(generate(pool, ids).logits, generate(model, ids, spec).logits, 5e-4)
        assert pool.reused == reused
    ids, mask = pad([question(0, 20), question(1, 15)])
    close(generate(pool, ids, mask=mask).logits, generate(model, ids, spec, mask=mask).logits)
    assert [cause.startswith("padding") for cause in pool.stats.unserved] == [True]


@pytest.mark.parametrize("name", ["llama", "falcon_h1"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 3},
        {"prompt_lookup_num_tokens": 2},
        {"guidance_scale": 2.0},
        {"prefill_chunk_size": 4},
        {"cache": None},
    ],
    ids=lambda options: next(iter(options)),
)
def test_attached_every_way_of_decoding_reuses(name, options):
    model, ids = build(name), tokens(4).repeat(1, 4)
    expected = generate(model, ids, **options).sequences
    pool = kvplugins.Pool(model)
    with pool.attach():
        for reused in (0, 15):
            assert generate(model, ids, **options).sequences.equal(expected)
            assert pool.reused == reused
    generate(model, ids)
    assert pool.stats.calls == 2 and "generate" not in vars(model)


def test_a_pipeline_with_a_streamer_and_with_batches(folder):
    pipe = transformers.pipeline("text-generation", folder(), max_new_tokens=4, do_sample=False)
    pipe.tokenizer.pad_token, pipe.tokenizer.padding_side = "~", "left"
    prompts = [f"The ferry leaves at nine. {text}" for text in ("When?", "And why so?", "How?")]
    expected = [pipe(prompt) for prompt in prompts]
    pool, streamer = kvplugins.Pool(pipe.model), transformers.TextIteratorStreamer(pipe.tokenizer)
    pool.attach()
    assert pipe(prompts[0], streamer=streamer) == expected[0]
    assert "".join(streamer) == expected[0][0]["generated_text"]
    assert pipe(prompts[1:], batch_size=2) == expected[1:]
    assert pool.reused == 2 * 26


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"inputs_embeds": torch.ones(1, 30, 64).cumsum(1).sin()}, "inputs_embeds"),
        ({"input_ids": tokens(30), "position_ids": 2 * torch.arange(30)[None]}, "position_ids"),
        ({"input_ids": tokens(30), "output_hidden_states": True}, "output_hidden_states"),
        ({"input_ids": tokens(30), "attention_mask": (torch.arange(30) != 9)[None]}, "padding after a real token"),
        ({"input_ids": tokens(30, rows=17)}, "a batch of short rows"),
        ({"bos_token_id": 5}, "inputs or a model that a session would refuse"),
    ],
)
def test_a_call_that_cannot_reuse_runs_under_the_same_policy(options, cause):
    model, spec = build("llama"), "kivi(bits=2, group_size=2, residual=2, exact_first=0)"
    expected, exact = generate(model, None, spec, new=9, **options), generate(model, None, new=9, **options)
    pool = kvplugins.Pool(model, "kivi", bits=2, group_size=2, residual=2, exact_first=0)
    with pool.attach():
        found = generate(model, None, new=9, **options)
    assert found.logits.equal(expected.logits) and not found.logits.allclose(exact.logits, atol=1e-4)
    assert pool.stats.unserved == {cause: 1} and pool.nbytes == 0


def test_a_call_that_chooses_its_cache_gets_it():
    model, ids = build("llama"), tokens(12)
    model.generation_config.cache_implementation = "plugin:nf4"  # a default gives way to the pool
    pool = kvplugins.Pool(model, "full")
    with pool.attach():
        assert generate(model, ids, "kivi").cache.plan.spec == "kivi"
        assert type(generate(model, ids, cache=transformers.DynamicCache()).cache) is transformers.DynamicCache
        assert generate(model, ids).cache.plan.spec == generate(model, ids, "full").cache.plan.spec == "full"
    assert pool.reused == 11
    assert pool.stats.unserved == {"another cache_implementation": 1, "a cache of its own": 1}


def test_the_returned_cache_is_the_callers_own():
    model, ids = tiny("llama"), tokens(80)
    pool = kvplugins.Pool(model)
    output = generate(pool, ids)
    longer = join(output.sequences, question(0))
    close(generate(model, longer, cache=output.cache).logits, generate(model, longer).logits)
    output.cache.layers[0].values.zero_()
    close(pool.logits(longer), fresh(model, longer))
    assert pool.reused == 85


def test_copies_and_sessions_of_an_attached_model_go_without_the_pool():
    model, ids = build("llama"), tokens(9)
    pool = kvplugins.Pool(model)
    with pool.attach():
        with pytest.raises(kvplugins.KVPluginsError, match="Another pool is attached"):
            kvplugins.Pool(model).attach()
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert other.generate.__self__ is other
        kvplugins.Session(model).generate(ids, max_new_tokens=1)
        with pool.attach():
            pass
        model.generate(ids, transformers.GenerationConfig(max_new_tokens=1), salt="a")
    assert pool.stats.calls == 1


def test_a_model_in_torch_compiles_wrapper():
    model = torch.compile(build("llama"))
    pool = kvplugins.Pool(model)
    with pool.attach():
        generate(model, tokens(9))
    generate(model, tokens(9))
    assert (pool.stats.calls, pool.stats.unserved) == (1, {})


@pytest.mark.parametrize("name", ["llama", "falcon_h1"])
@pytest.mark.parametrize("survives", [0, 1, 3])
def test_a_failed_call_damages_nothing(name, survives):
    model, ids, passes = build(name), tokens(20), itertools.count()
    pool = kvplugins.Pool(model)
    pool.logits(ids[:, :12])

    def interrupt(*_):
        if next(passes) >= survives:
            raise KeyboardInterrupt

    with model.model.layers[2].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        pool.generate(ids, max_new_tokens=9, **GREEDY)
    assert not pool._holdings._in_use
    close(pool.logits(ids), fresh(model, ids))
    assert pool.reused == 12


@pytest.mark.parametrize("name", ["llama", "falcon_h1"])
def test_threads_with_a_small_budget_and_cancelled_calls(name):
    model, budget = tiny(name), 250 * TOKEN_BYTES
    pool = kvplugins.Pool(model, max_bytes=budget)

    def client(number):
        chance, ids = random.Random(number), question(number % 2, 70)
        for turn in range(5):
            ids = join(ids, question(chance.randrange(3)))
            if chance.random() < 0.3:
                with pytest.raises(ZeroDivisionError):
                    generate(pool, ids, stopping_criteria=[lambda *_, **__: 1 / 0])
            output = generate(pool, ids, new=2)
            with torch.no_grad():
                close(output.logits[:, 1], fresh(model, output.sequences[:, :-1]), 5e-4)
            assert pool.nbytes <= budget
            ids = output.sequences if turn % 2 else ids[:, :70]

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(client, range(6)))
    assert pool.stats.dropped > 0 and pool.stats.reused_tokens > 0


def test_a_thread_waits_for_the_document_that_another_is_computing(monkeypatch):
    model, document = build("llama", max_position_embeddings=512), tokens(300)
    pool, is_waiting, others = kvplugins.Pool(model), threading.Event(), []
    look = holdings.Holdings._computing_more

    def looking(*args):
        found = look(*args)
        if found:
            is_waiting.set()
        return found

    def ask_meanwhile(*_):
        if not others:
            others.append(threads.submit(lambda: (pool.logits(join(document, question(1))), pool.reused)))
            assert is_waiting.wait(60)

    monkeypatch.setattr(holdings.Holdings, "_computing_more", looking)
    with ThreadPoolExecutor(1) as threads, model.register_forward_pre_hook(ask_meanwhile):
        pool.generate(join(document, question(0)), max_new_tokens=2)
        logits, reused = others[0].result(60)
    close(logits, fresh(model, join(document, question(1))))
    assert reused == 300


@pytest.mark.parametrize("seed", range(10))
def test_the_tree_against_a_plain_list(seed):
    chance, tree, items = random.Random(seed), Tree(), {}

    class Item(SimpleNamespace):
        __hash__, __eq__ = object.__hash__, object.__eq__

        def can_return_to(self, length):
            return seed % 2 or length in self.checkpoints

    def shared(a, b):
        return [*(x == y for x, y in zip(a, b)), False].index(False)

    for _ in range(300):
        row = tuple(chance.choices([1, 256, -5], k=chance.randint(1, 6)))
        key = key_of(torch.tensor(row))
        item, length, _ = tree.match(key)
        points = [(other, at) for other, x in items.items() for at in range(1, len(other) + 1) if x.can_return_to(at)]
        points += [(other, len(other)) for other in items]
        assert length == max((at for other, at in points if shared(row, other) >= at), default=0)
        assert not length or item.key[: 8 * length] == key[: 8 * length]
        assert tree.within(key) == [items[row[:at]] for at in range(1, len(row) + 1) if row[:at] in items]
        if items and chance.random() < 0.45:
            tree.remove(items.pop(chance.choice(list(items))))
        elif row not in items:
            items[row] = Item(key=key, checkpoints={chance.randint(1, len(row)) for _ in range(2)})
            tree.add(items[row])
    for item in items.values():
        tree.remove(item)
    assert not tree


def test_sizes_as_people_type_them():
    table = {"2GiB": 2**31, "2 gb": 2 * 10**9, "1.5M": 3 * 2**19, "512": 512, "64kB": 64000, 0: 0, 2e9: 2 * 10**9}
    assert {size: parse_size(size, "size") for size in table} == table


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"max_bytes": size}, "max_bytes must be") for size in (-1, "lots", "2 GiBs", True, 0.5, None, "1.5")),
        ({"max_disk_bytes": "-1GB"}, "max_disk_bytes must be"),
        ({"spill_to": __file__}, "Cannot spill to"),
        ({"spec": "static"}, "needs max_length"),
        ({"spec": "kivy"}, "Did you mean 'kivi'"),
        ({"spec": "kivi", "bits": 5}, "bits"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(kvplugins.KVPluginsError, match=message):
        kvplugins.Pool(tiny("llama"), **options)


def test_bad_calls_and_models():
    with pytest.raises(kvplugins.KVPluginsError, match="A pool cannot serve T5"):
        kvplugins.Pool(tiny("t5"))
    pool = kvplugins.Pool(tiny("llama"))
    for arguments in ({"salt": 5}, {"input_ids": tokens(4) + 1000}, {"attention_mask": torch.ones(1, 2)}):
        for method in (pool.generate, pool.logits):
            with pytest.raises(kvplugins.KVPluginsError):
                method(**{"input_ids": tokens(4)} | arguments)
    assert pool.stats == kvplugins.PoolStats()
