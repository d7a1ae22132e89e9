import json
import re

import pytest
import transformers

from kvplugins._cli import main
from kvplugins._sizes import parse_count
from models import config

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
    "arguments", [("--tokens", "3,2"), ("--tokens", "1.5"), ("--budget", "4 gigs"), ("--batch", 0)]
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
    assert all(row["nbytes"] <= budget for row in report["fits"])
    assert 0.94 < report["too_large"][0]["most_tokens"] / (budget / 2 / TOKEN) < 1  # less the spare room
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
