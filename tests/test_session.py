import pytest
import torch
import transformers

import kvplugins
from kvplugins._session import matching, splits
from models import KINDS, SMALL_KIVI, build, close, generate, left_padded, long_rope_model, tiny, tokens

OWN_STATE = ["rwkv", "xlstm", "minimax"]
MODELS = [*KINDS.values(), "mamba", "zamba", "qwen4_text", "dory", "gpt2", *OWN_STATE]
GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}


def fresh(model, ids):
    return model(ids, use_cache=False).logits[:, -1]


@pytest.mark.parametrize("name", MODELS)
def test_any_edit_gives_fresh_logits_and_reused_is_true(name, fed):
    model, ids = tiny(name), tokens(30)
    edited = torch.cat([ids[:, :22], tokens(5, seed=1)], 1)
    session, shapes = kvplugins.Session(model), fed(model)
    for sequence, least in [
        (ids[:, :20], 0),
        (ids, 20),
        (ids, 29),
        (edited, 19),
        (ids[:, :20], 19),
        (ids[:, :3], 0),
        (tokens(9, seed=2), 0),
        (ids[:, :1], 0),
    ]:
        expected = fresh(model, sequence)
        shapes.clear()
        close(session.logits(sequence), expected, 5e-4)
        assert least <= session.reused == sequence.shape[1] - sum(length for _, length in shapes)
        assert len(shapes) <= 2 or name == "zamba"


@pytest.mark.parametrize("name", MODELS)
def test_generate_append_generate(name):
    model, ids = tiny(name), tokens(9)
    session = kvplugins.Session(model)
    for turn in range(3):
        options = {"max_new_tokens": 4, "repetition_penalty": 3.0, **GREEDY}
        options |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        output = session.generate(**options)
        assert output.equal(model.generate(use_cache=False, **options))
        assert session.reused == (ids.shape[1] - 4 if turn else 0)
        ids = torch.cat([output, tokens(3, seed=turn)], 1)


@pytest.mark.parametrize(
    "spec", [SMALL_KIVI, "static(max_length=64)", "offloaded", "full", "sliding(window=6, sinks=1)", "nf4"]
)
@pytest.mark.parametrize("name", ["gemma3_text", "falcon_h1"])
def test_every_policy(name, spec):
    model, ids = tiny(name), tokens(30)
    session = kvplugins.Session(model, spec)
    first = session.logits(ids[:, :20])
    session.generate(ids, max_new_tokens=3, **GREEDY)
    assert session.reused == 20
    close(session.logits(ids[:, :20]), first, 0.2 if spec == SMALL_KIVI else 1e-4)
    assert session.reused == 19


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "bamba", "zamba", "deepseek_v4", *OWN_STATE])
@pytest.mark.parametrize("lengths", [[14, 3, 9], [2, 1]])
def test_padded_batches_give_each_row_what_it_gives_alone(name, lengths):
    model, (ids, mask) = tiny(name), left_padded(lengths)
    session = kvplugins.Session(model)
    for turn in range(2):
        logits = session.logits(ids, attention_mask=mask)
        assert session.reused == turn * max(lengths)
        for row in range(len(ids)):
            close(logits[row], fresh(model, ids[row, mask[row] == 1][None])[0], 5e-4)
        more = tokens(3, rows=len(ids), seed=5)
        ids, mask = torch.cat([ids, more], 1), torch.cat([mask, torch.ones_like(more)], 1)


def test_the_mask_is_part_of_the_prefix_and_rows_may_move():
    model, ids = tiny("llama"), tokens(10, rows=2)
    session, mask = kvplugins.Session(model), torch.ones_like(ids)
    session.logits(ids)
    close(session.logits(ids.flip(0)), fresh(model, ids.flip(0)))
    assert session.reused == 9
    mask[1, :2] = 0
    close(session.logits(ids, mask)[1], fresh(model, ids[1:, 2:])[0])
    assert session.reused == 0


@pytest.mark.parametrize("name", ["llama", "falcon_h1", *OWN_STATE])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}])
def test_branches_compute_the_prefix_once(name, options, fed):
    model, ids = tiny(name), tokens(12)
    expected = generate(model, ids, new=4, use_cache=False, **options).sequences
    session, shapes = kvplugins.Session(model), fed(model)
    assert generate(session, ids, new=4, **options).sequences.equal(expected)
    assert shapes[0] == (1, 11) and sum(rows * length for rows, length in shapes[1:]) == 3 * 4
    session.logits(expected[:1])
    assert session.reused == 11


@pytest.mark.parametrize("name", ["llama", "bamba", "rwkv"])
def test_continuations_of_one_prefix_compute_it_once(name, fed):
    model = tiny(name)
    ids = torch.cat([tokens(12).repeat(3, 1), tokens(4, rows=3, seed=1)], 1)
    expected, shapes = fresh(model, ids), fed(model)
    close(kvplugins.Session(model).logits(ids), expected)
    assert sum(rows * length for rows, length in shapes) == 12 + 3 * 4


@pytest.mark.parametrize("name", ["llama", "jamba", "xlstm"])
def test_long_inputs_are_chunked(name, fed, monkeypatch):
    monkeypatch.setattr(splits, "CHUNK_TOKENS", 8)
    model = tiny(name)
    expected, shapes = fresh(model, tokens(30)), fed(model)
    close(kvplugins.Session(model).logits(tokens(30)), expected)
    assert max(length for _, length in shapes) == 8


def test_a_prefix_is_not_reused_across_a_change_of_rotary_scale():
    model, ids = long_rope_model(), tokens(20)
    session = kvplugins.Session(model)
    for length, reused in [(10, 0), (16, 0), (20, 16), (11, 0), (12, 11), (13, 0)]:
        close(session.logits(ids[:, :length]), fresh(model, ids[:, :length]))
        assert session.reused == reused


@pytest.mark.parametrize("name", ["gemma3_text", "rwkv"])
def test_processors_criteria_and_streamers_see_the_whole_sequence(name):
    session, ids, seen = kvplugins.Session(tiny(name)), tokens(12), []
    session.logits(ids[:, :8])
    streamer = type("Streamer", (), {"put": lambda _, x: seen.append(x.numel()), "end": lambda _: seen.append("end")})()
    session.generate(
        transformers.BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids)}),
        logits_processor=[lambda ids, scores: seen.append(ids.shape[1]) or scores],
        stopping_criteria=[lambda ids, scores: torch.tensor([ids.shape[1] == 14])],
        streamer=streamer,
        max_new_tokens=9,
    )
    assert seen == [12, 12, 1, 13, 1, "end"]


@pytest.mark.parametrize("name", ["gemma3_text", "jamba"])
def test_speculation(name):
    model, ids = tiny(name), tokens(4).repeat(1, 4)
    session = kvplugins.Session(model)
    output = generate(session, ids, prompt_lookup_num_tokens=3)
    close(output.logits, generate(model, ids).logits)
    close(session.logits(output.sequences), fresh(model, output.sequences))
    assert session.reused == 21


@pytest.mark.parametrize("name", ["llama", "falcon_h1", "rwkv"])
def test_a_fork_is_independent(name):
    model, ids = tiny(name), tokens(20)
    parent = kvplugins.Session(model)
    parent.logits(ids[:, :12])
    child = parent.fork()
    child.logits(torch.cat([ids[:, :11], tokens(6, seed=3)], 1))
    assert child.reused == 11
    close(parent.logits(ids), fresh(model, ids))
    assert parent.reused == 12


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "falcon_h1", "deepseek_v4", "rwkv", "minimax"])
@pytest.mark.parametrize("survives", [0, 1, 3])
def test_ctrl_c_in_the_middle_of_a_forward_pass(name, survives):
    model, ids, passes = build(name), tokens(20), []
    session = kvplugins.Session(model)
    session.logits(ids[:, :12])

    def interrupt(*_):
        passes.append(1)
        if len(passes) > survives:
            raise KeyboardInterrupt

    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    with layers[2].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        session.generate(ids, max_new_tokens=9, **GREEDY)
    close(session.logits(ids), fresh(model, ids))
    assert session.reused >= 11


def test_ctrl_c_inside_the_cache_starts_again(monkeypatch):
    model, ids = tiny("llama"), tokens(20)
    session = kvplugins.Session(model)
    session.logits(ids[:, :12])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("kvplugins._storage.history.History.note_appended", lambda *_: 1 / 0)
        session.logits(ids)
    close(session.logits(ids), fresh(model, ids))
    assert session.reused == 0


@pytest.mark.parametrize("name", ["mistral", "mamba2"])
def test_memory_stays_flat(name):
    session, ids, sizes = kvplugins.Session(tiny(name)), tokens(20), []
    for _ in range(16):
        ids = torch.cat([session.generate(ids, max_new_tokens=2, **GREEDY), tokens(2)], 1)
        sizes.append(session.nbytes)
    assert max(sizes[10:]) <= max(sizes[:10])


def test_long_turns_on_a_sliding_model_stay_near_the_plan_and_the_last_prompt_can_be_edited():
    model, ids = build("mistral", sliding_window=128, max_position_embeddings=2048), tokens(150)
    session = kvplugins.Session(model)
    for turn in range(7):
        reply = session.generate(ids, max_new_tokens=2, **GREEDY)
        assert session.nbytes < 3.5 * session.plan.nbytes(ids.shape[1])
        ids = torch.cat([reply, tokens(150, seed=turn)], 1)
    edited = torch.cat([reply[:, :-100], tokens(5)], 1)
    close(session.logits(edited), fresh(model, edited))
    assert session.reused == reply.shape[1] - 153


@pytest.mark.parametrize("seed", range(20))
def test_each_row_is_matched_with_the_best_held_row(seed):
    torch.manual_seed(seed)
    values = torch.tensor([-1, 1, 256])
    held, wanted = values[torch.randint(3, (40, 6))], values[torch.randint(3, (40 if seed % 2 else 3, 4 + seed % 4))]
    rows, common = matching.best_rows(held, wanted)

    def shared(a, b):
        return [*(x == y for x, y in zip(a.tolist(), b.tolist())), False].index(False)

    assert common == min(max(shared(row, other) for other in held) for row in wanted)
    assert all(shared(row, held[index]) >= common for row, index in zip(wanted, rows))


def test_checkpoints_copy_only_what_cannot_be_cropped():
    sizes = []
    for length in (20, 200):
        session = kvplugins.Session(tiny("falcon_h1"))
        session.logits(tokens(length))
        sizes.append(session.nbytes - session._prefix.cache.nbytes)
    assert sizes[0] == sizes[1] > 0


@pytest.mark.parametrize(
    "name", ["recurrent_gemma", "xlnet", "t5", "reformer", "blt", "cpmant", "git", "moshi", "prophetnet"]
)
def test_models_whose_state_cannot_be_carried_are_refused(name):
    with pytest.raises(kvplugins.KVPluginsError, match="A session cannot serve"):
        kvplugins.Session(tiny(name))


@pytest.mark.parametrize(
    "arguments",
    [
        {"pixel_values": torch.ones(1)},
        {"inputs_embeds": torch.ones(1, 3, 64), "input_ids": None},
        {"encoder_outputs": (torch.ones(1),)},
        {"cache_implementation": "static"},
        {"generation_config": transformers.GenerationConfig(cache_implementation="plugin:kivi")},
        {"attention_mask": torch.ones(1, 2)},
        {"input_ids": tokens(0)},
        {"input_ids": tokens(4)[0]},
        {"input_ids": tokens(4).float()},
        {"input_ids": tokens(4) + 1000},
    ],
)
@pytest.mark.parametrize("method", ["generate", "logits"])
def test_bad_input_leaves_the_session_as_it_was(method, arguments):
    session = kvplugins.Session(tiny("llama"))
    session.logits(tokens(9))
    with pytest.raises(kvplugins.KVPluginsError):
        getattr(session, method)(**{"input_ids": tokens(4, seed=1)} | arguments)
    session.logits(tokens(10))
    assert session.reused == 9


def test_a_session_takes_a_generation_config_by_position():
    model, ids = tiny("llama"), tokens(9)
    config = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, pad_token_id=0)
    assert kvplugins.Session(model).generate(ids, config).equal(model.generate(ids, config))


def test_a_models_own_state_refuses_speculation():
    with pytest.raises(kvplugins.KVPluginsError, match="Drop the speculation"):
        kvplugins.Session(tiny("rwkv")).generate(tokens(9), prompt_lookup_num_tokens=3)
