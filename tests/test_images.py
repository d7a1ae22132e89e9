import pytest
import torch
import transformers

import kvplugins
from kvplugins._session import splits
from models import close, generate
from pictures import CONFIGS, IMAGE, prompt, tower, vision_model

INTRO, WHAT, WHERE, WHY = [5, 6, 7, 8, 9], [10, 11, 12, 13], [20, 21, 22], [30, 31, 32]
QUIET = {"bad_words_ids": [[IMAGE]]}
HOLDERS = [kvplugins.Session, kvplugins.Pool]


def fresh(model, inputs):
    return model(**inputs, use_cache=False).logits[:, -1]


@pytest.fixture
def looks():
    """Counts the calls of a model's vision tower."""
    hooks = []

    def watch(model):
        calls = []
        hooks.append(tower(model).register_forward_hook(lambda *_: calls.append(1)))
        return calls

    yield watch
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("name", CONFIGS)
def test_a_picture_counts_by_its_contents_and_is_looked_at_once(name, holder, looks):
    model = vision_model(name)
    held, calls = holder(model), looks(model)
    picture = prompt(name, INTRO, 1)["input_ids"].shape[1]
    answers = []
    for parts, least, most in [
        ((INTRO, 1, WHAT), 0, 0),
        ((INTRO, 1, WHERE), 0, picture),  # a model that cannot crop now learns where prompts branch
        ((INTRO, 1, WHY), picture, picture),
        ((INTRO, 3, WHY), 0, 6),  # the same ids
        ((INTRO, WHY), 0, 5),
    ]:
        inputs = prompt(name, *parts)
        expected = generate(model, None, new=3, **inputs, **QUIET).logits
        generate(model, None, new=1, **prompt(name, 2, 4, WHAT))  # the model remembers the positions of its last call
        calls.clear()
        answers.append(generate(held, None, new=3, **inputs, **QUIET).logits)
        close(answers[-1], expected, 5e-4)
        assert least <= held.reused <= most
        assert len(calls) == (len(parts) == 3 and held.reused < picture)
    assert not answers[2].allclose(answers[3], atol=1e-2)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_second_picture_leaves_the_first_where_it_is(name, monkeypatch):
    monkeypatch.setattr(splits, "CHUNK_TOKENS", 3)  # shorter than a picture
    model, first = vision_model(name), prompt(name, INTRO, 1, WHAT)
    pool = kvplugins.Pool(model)
    close(pool.logits(**first), fresh(model, first), 5e-4)
    both = prompt(name, INTRO, 1, WHAT, 2, WHERE)
    close(pool.logits(**both), fresh(model, both), 5e-4)
    # Pixtral has a run of tokens for each row of an image, so it is not known where one image ends.
    assert pool.reused == (5 if name == "mistral3" else first["input_ids"].shape[1])


@pytest.mark.parametrize("name", ["llava", "gemma3", "qwen2_vl"])
@pytest.mark.parametrize("ends_in_picture", [False, True])
def test_beams(name, ends_in_picture):
    model, inputs = vision_model(name), prompt(name, INTRO, 1, WHAT, 2)
    if ends_in_picture:
        inputs = {key: x[:, :-1] if key.endswith(("ids", "mask")) else x for key, x in inputs.items()}
    expected = generate(model, None, num_beams=2, **inputs, **QUIET)
    pool = kvplugins.Pool(model)
    pool.logits(**prompt(name, INTRO, 1, WHAT))
    close(generate(pool, None, num_beams=2, **inputs, **QUIET).logits, expected.logits, 5e-4)


@pytest.mark.parametrize("name", ["llava", "qwen2_vl"])
def test_rows_that_swap_their_pictures(name):
    def batch(*seeds):
        rows = [prompt(name, INTRO, seed, WHAT) for seed in seeds]
        return {key: torch.cat([row[key] for row in rows]) for key in rows[0]}

    model = vision_model(name)
    session, pool = kvplugins.Session(model), kvplugins.Pool(model)
    for seeds, reused in [((1, 3), 0), ((1, 3), batch(1)["input_ids"].shape[1] - 1), ((3, 1), 6)]:
        expected = fresh(model, batch(*seeds))
        close(session.logits(**batch(*seeds)), expected, 5e-4)
        close(pool.logits(**batch(*seeds)), expected, 5e-4)
        assert session.reused == reused
    assert pool.stats.unserved == {"images, in a batch or with padding": 3}


def test_pictures_survive_in_files(tmp_path, looks):
    model, inputs = vision_model("qwen2_vl"), prompt("qwen2_vl", INTRO, 1, WHERE)
    session, pool = kvplugins.Session(model), kvplugins.Pool(model, max_bytes=0, spill_to=tmp_path / "spill")
    for held in (session, pool):
        held.logits(**prompt("qwen2_vl", INTRO, 1, WHAT))
    session.save(tmp_path / "session")
    expected, calls = fresh(model, inputs), looks(model)
    for held in (kvplugins.Session.load(tmp_path / "session", model), pool):
        close(held.logits(**inputs), expected)
        assert (held.reused, calls) == (13, [])


@pytest.mark.parametrize(
    "change",
    [
        {"token_type_ids": torch.ones(1, 15, dtype=torch.long)},
        {"pixel_values": [torch.ones(3, 8, 8)]},
        {"input_ids": torch.full((1, 15), 5)},
        {"pixel_values_videos": torch.ones(1)},
    ],
)
def test_a_session_refuses_what_it_cannot_recognize(change):
    with pytest.raises(kvplugins.KVPluginsError, match="A session cannot take"):
        kvplugins.Session(vision_model("gemma3")).logits(**prompt("gemma3", INTRO, 1, WHAT) | change)


@pytest.mark.hub
def test_a_second_question_to_smolvlm(looks):
    from PIL import Image

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)

    def ask(colour, text):
        content = [{"type": "image"}, {"type": "text", "text": text}]
        chat = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=chat, images=[Image.new("RGB", (64, 64), colour)], return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=2, do_sample=False)
        return processor.decode(output[0, inputs.input_ids.shape[1] :]).lower()

    pool, calls, question = kvplugins.Pool(model), looks(model), "What colour is this? Answer in one word."
    with pool.attach():
        ask("red", "Describe this.")
        assert "red" in ask("red", question)
        assert len(calls) == 1 and pool.reused > 64
        assert "blue" in ask("blue", question)
