import json
import re

import pytest
import torch
import transformers

import kvplugins
from kvplugins._plan import peak_nbytes
from kvplugins_cli import main
from kvplugins_cli.options import parse_count
from models import build, config, generate, tokens

TOKEN = 8 * 2 * 2 * 64 * 2  # bytes: layers, keys and values, heads, channels, bfloat16


@pytest.fixture
def plan(tmp_path, capsys):
    sizes = {"num_hidden_layers": 8, "hidden_size": 128, "num_attention_heads": 2, "max_position_embeddings": 2**15}

    def run(*arguments, made=None):
        (made or transformers.LlamaConfig(**sizes, dtype="bfloat16")).save_pretrained(tmp_path)
        with pytest.raises(SystemExit):
            main(["plan", str(tmp_path), *map(str, arguments)])
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return run


def test_counts_as_people_type_them():
    table = {"32k": 32768, "1M": 2**20, "8,000": 8000, "1_000_000": 10**6, "1.5K": 1536, " 7 ": 7, 4096: 4096}
    assert {text: parse_count(text, "n", 2**30) for text in table} == table


@pytest.mark.parametrize(
    "arguments",
    [
        ("--tokens", "3,2"),
        ("--tokens", "1.5"),
        ("--tokens", "32.000"),
        ("--budget", "32.000"),
        ("--budget", "4 gigs"),
        ("--batch", 0),
    ],
)
def test_other_numbers_are_refused(plan, arguments):
    assert re.search(f"Error.*{arguments[0]}", plan(*arguments))


def test_the_specs_that_fit_come_least_lossy_first_and_the_others_say_what_would(plan):
    budget = 2 * 2**15 * TOKEN // 4
    report = plan("--tokens", "32k", "--batch", 2, "--budget", "64MiB", "--json")
    assert report["budget"] == budget
    assert [row["spec"] for row in report["too_large"]] == [
        "auto",
        "kivi(bits=8)",
        "calibrated(bits=4)",
        "kivi",
        "kivi(key_bits=4, value_bits=2)",
    ]
    assert [row["spec"] for row in report["fits"]][:2] == ["calibrated(bits=3)", "calibrated(bits=2)"]
    assert all(row["nbytes"] <= row["peak_nbytes"] <= budget for row in report["fits"])
    assert 0.75 < report["too_large"][0]["most_tokens"] / (budget / 2 / TOKEN) < 1  # less the spare room
    window = int(re.search(r"window=(\d+)", report["fits"][-1]["spec"])[1])
    for size, fits in [(window, True), (window + 256, False)]:
        spec = f"sliding(window={size}, sinks=4)+kivi"
        assert plan("--tokens", "32k", "--batch", 2, "--budget", budget, "-p", spec, "--json")["fits"] == fits


def test_when_nothing_fits_it_says_what_would(plan):
    assert re.search(
        r"Nothing fits one row of 9 tokens in 1.0 KiB. auto would, in 72.0 KiB", plan("--tokens", 9, "--budget", "1k")
    )
    assert "takes no cache" in plan("--budget", "1GB", made=config("rwkv"))


def test_equal_layers_share_a_row_and_a_length_past_the_models_is_named(plan):
    assert re.findall(r"^(\d\S*) +full_attention", plan(), re.MULTILINE) == ["0-7"]
    kinds = 5 * ["sliding_attention", "sliding_attention", "full_attention"]
    out = plan(made=config("gemma3_text", num_hidden_layers=15, layer_types=kinds))
    assert "0-1, 3-4, ..., 12-13" in out and "2, 5, ..., 14" in out
    assert "Warning" not in plan("--tokens", "32k") and "more than the 32,768" in plan("--tokens", 32769)


def test_cross_attention_is_counted(plan):
    made = transformers.WhisperConfig(dtype="bfloat16")  # 4 layers of 384 channels, and 1,500 frames
    cross = [layer["nbytes"] for layer in plan("--json", made=made)["layers"] if layer["kind"] == "cross_attention"]
    assert cross == [1500 * 2 * 384 * 2] * 4
    exact, packed = (
        plan("--tokens", 1, "--encoder-tokens", "3k", *more, "--json", made=made)["nbytes"]
        for more in ([], ["--cross-attention", "kivi(residual=0)"])
    )
    assert exact == pytest.approx(4 * 3072 * 2 * 384 * 2, rel=0.01) and packed < exact / 2.9
    assert "no cross-attention" in plan("--encoder-tokens", 5)


@pytest.mark.parametrize("chunk", [33, 65, 512])
@pytest.mark.parametrize(
    "spec", ["auto", "kivi", "kivi(bits=2, residual=0)", "sliding(window=100)", "sliding(window=768, sinks=4)+kivi"]
)
def test_no_step_passes_the_planned_peak(spec, chunk):
    made = transformers.LlamaConfig(num_hidden_layers=1, hidden_size=32, num_attention_heads=1)
    cache, seen = kvplugins.make_cache(made, spec), 0
    for count in [chunk] * (1100 // chunk) + [1] * 70:
        cache.update(torch.randn(1, 1, count, 32), torch.randn(1, 1, count, 32), 0)
        seen += count
        assert cache.nbytes <= peak_nbytes(cache.plan, seen, None, rows=1)
    assert peak_nbytes(cache.plan, seen, None, rows=1) < 2.3 * cache.nbytes


def test_a_score_is_never_said_to_fit(plan):
    assert not any("snapkv" in row["spec"] for row in plan("--budget", "8MiB", "--json")["fits"])
    verdicts = [plan("--budget", most, "-p", "snapkv(budget=256)", "--json")["fits"] for most in ("8MiB", "8KiB")]
    assert verdicts == [None, False]


def test_a_spec_that_saves_nothing_is_not_listed(plan):
    made = transformers.MistralConfig(num_hidden_layers=1, sliding_window=256)
    specs = [row["spec"] for row in plan("--budget", "1GiB", "--json", made=made)["fits"]]
    assert "kivi" in specs and not any("window" in spec for spec in specs)


def test_an_encoder_decoder_gets_a_codec_for_its_cross_attention(plan):
    arguments, made = ("--tokens", 20, "--budget", "4MiB", "--json"), transformers.WhisperConfig(dtype="bfloat16")
    best = plan(*arguments, made=made)["fits"][0]
    assert (best["spec"], best["cross_attention"]) == ("kivi", "kivi(residual=0)")
    (only,) = plan(*arguments, "--cross-attention", "kivi(residual=0)", made=made)["fits"]
    assert (only["spec"], only["loss"]) == ("auto", "that of the cross-attention's codec")


@pytest.mark.parametrize(("encoder", "decoder"), [(3, 1), (1, 3)])
def test_an_encoder_decoder_has_its_decoders_layers(encoder, decoder):
    for name in ("t5", "mt5", "umt5", "longt5"):
        made = transformers.AutoConfig.for_model(name, num_layers=encoder, num_decoder_layers=decoder)
        assert len(kvplugins.plan(made).layers) == len(kvplugins.plan(made).cross_layers) == decoder
    made = transformers.ProphetNetConfig(
        num_encoder_layers=encoder, num_decoder_layers=decoder, num_decoder_attention_heads=4
    )
    assert [item.layer.heads for item in kvplugins.plan(made).layers] == [4] * decoder
    model = build("t5", num_layers=encoder, num_decoder_layers=decoder)
    torch.testing.assert_close(
        generate(model, tokens(5), "auto").logits, generate(model, tokens(5), use_cache=False).logits
    )
