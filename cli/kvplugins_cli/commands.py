"""Every command, as a dataclass: its docstring is the help, and its fields are the arguments and options.

To add an option, add a field. To add the command NAME, add a class here, and a function `run` that takes an instance
of it in `kvplugins/_cli/NAME.py`. In help, a paragraph that starts with `\\b` keeps its line breaks.
"""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from .options import AsJson, Device, Dtype, Model, MoreSpecs, policy_option, token_count
from .running import PASSED_ON, Command, PlanCommand, ServeCommand

_MAX_ROWS = 2**20

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kvplugins {version('kvplugins')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Pluggable per-layer KV caches for Hugging Face transformers.

    A policy decides how a model's cache holds its tokens: it may quantize, evict or offload them. A SPEC names
    policies and their options, joined by +, such as 'kivi(bits=2)+offloaded'. The spec auto is the exact cache.

    'kvplugins COMMAND --help' explains a command, with an example.
    """


@app.command("list", cls=Command)
@dataclass(frozen=True, kw_only=True)
class ListOptions:
    """List the installed policies and their options.

    Also shows the package of each, the attention kernel in use, and any plugin that failed to load.
    """

    as_json: AsJson = False


@app.command("plan", cls=PlanCommand)
@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """Show how much memory a model's cache would take.

    Shows each layer's policy and bytes, or which specs fit a budget. Reads only the model's config, not its weights.

    \b
    Examples:
      kvplugins plan Qwen/Qwen3-0.6B --tokens 32k --policy kivi
      kvplugins plan Qwen/Qwen3-0.6B --tokens 32k --budget 1GiB
    """

    context: typer.Context
    model: Model
    policy: Annotated[str, policy_option("The spec to plan, such as 'kivi(bits=2)'. Repeat it for several.")] = "auto"
    tokens: Annotated[int, token_count("--tokens", "The length of each sequence, such as 8000 or 32k.")] = 4096
    batch: Annotated[
        int, typer.Option(min=1, max=_MAX_ROWS, metavar="N", help="How many sequences (rows) the cache holds.")
    ] = 1
    budget: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Memory for the cache, such as 4GiB. Without --policy, list what fits."),
    ] = None
    cross_attention: Annotated[
        str | None,
        typer.Option(metavar="SPEC", help="How an encoder-decoder stores its encoder's tokens: 'kivi(residual=0)'."),
    ] = None
    encoder_tokens: Annotated[
        int | None, token_count("--encoder-tokens", "How many tokens the encoder, or the images, give to the decoder.")
    ] = None
    dtype: Dtype = "auto"
    as_json: AsJson = False

    @property
    def given_specs(self) -> list[str]:
        """The value of every --policy. Empty if there was none."""
        return self.context.meta.get("policy", [])


@app.command("calibrate", cls=Command)
@dataclass(frozen=True, kw_only=True)
class CalibrateOptions:
    """Measure a model, once, for the policies that need it.

    The policy calibrated fits its compression to one model, so it needs this first. Prints the file that holds the
    result. Specs find that file by themselves if it is in your cache folder.

    \b
    Example:
      kvplugins calibrate Qwen/Qwen3-0.6B
    """

    model: Model
    policy: Annotated[str, policy_option("The spec whose policies to measure for.")] = "calibrated"
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Text like your prompts, to measure on. By default the model writes some."),
    ] = None
    output: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The file or folder to write to. By default your cache folder.")
    ] = None
    device: Device = "cpu"
    dtype: Dtype = "auto"


@app.command("generate", cls=Command)
@dataclass(frozen=True, kw_only=True)
class GenerateOptions:
    """Continue a prompt under a policy.

    Prints the reply as it comes, always taking the likeliest token. Then reports the cache's size and the speed.

    \b
    Examples:
      kvplugins generate Qwen/Qwen3-0.6B -p kivi --chat --prompt "Why is ice slippery?"
      kvplugins generate Qwen/Qwen3-0.6B --session book.session \\
          --prompt-file book.txt --prompt "In short:"
    """

    model: Model
    policy: Annotated[
        str | None, policy_option("Such as 'kivi(bits=2)'. By default the session's, else the model's own, else auto.")
    ] = None
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The prompt. It follows --prompt-file, if both are given.")
    ] = None
    prompt_file: Annotated[Path | None, typer.Option(metavar="FILE", help="A text file that starts the prompt.")] = None
    session: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Keeps the cache between runs, so that a prompt's unchanged start is computed once. Made if missing.",
        ),
    ] = None
    max_new_tokens: Annotated[int, token_count("--max-new-tokens", "The longest reply, in tokens.")] = 64
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a user's message, in the model's chat template.")
    ] = False
    dtype: Dtype = "auto"
    device: Device = "cpu"


@app.command("compare", cls=Command)
@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    """Measure the memory, speed and quality of policies.

    The model reads a prompt, then predicts the text after it. KL is how far those predictions are from the exact
    cache's, so 0 is best. recall is the same while the model repeats a part of its prompt.

    \b
    Example:
      kvplugins compare Qwen/Qwen3-0.6B -p kivi 'kivi(bits=2)' --text book.txt
    """

    model: Model
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The text to measure on. By default the model writes some.")
    ] = None
    policy: Annotated[
        list[str] | None, policy_option("One or more specs to measure. By default auto, kivi and 'kivi(bits=2)'.")
    ] = None
    more: MoreSpecs = None
    tokens: Annotated[int | None, token_count("--tokens", "Tokens in a prompt. By default 1000, or what fits.")] = None
    scored: Annotated[int | None, token_count("--scored", "Tokens predicted after a prompt. By default 160.")] = None
    passages: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="How many prompts to average, if the text is long enough.")
    ] = 2
    stock: Annotated[bool, typer.Option(help="Measure transformers' own static and quantized caches too.")] = True
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw memory against quality and speed. Needs matplotlib.")
    ] = None
    dtype: Dtype = "float32"
    device: Device = "cpu"
    as_json: AsJson = False


@app.command("diff", cls=Command)
@dataclass(frozen=True, kw_only=True)
class DiffOptions:
    """Find where a policy first departs from the exact cache.

    Runs the model twice on the same tokens, and names the first step, layer, tensor, row and position where the runs
    differ. Exits with 1 if they do.

    \b
    Example:
      kvplugins diff Qwen/Qwen3-0.6B --policy kivi --text book.txt
    """

    model: Model
    text: Annotated[Path, typer.Option("--text", metavar="FILE", help="A text file that holds the prompt.")]
    policy: Annotated[str, policy_option("The spec to examine, such as 'kivi(bits=2)'.")] = "auto"
    against: Annotated[
        str | None,
        typer.Option(metavar="SPEC", help="The other run's spec. By default auto, or --policy in the other modes."),
    ] = None
    mode: Annotated[
        Literal["policy", "batch", "steps"],
        typer.Option(
            help="What to compare. policy: the policy with the exact cache. batch: prompts run together with each run "
            "alone; every line of the text is a prompt. steps: a prompt fed token by token with one fed at once."
        ),
    ] = "policy"
    tokens: Annotated[int, token_count("--tokens", "Each prompt is cut to so many tokens.")] = 256
    steps: Annotated[int, typer.Option(min=0, metavar="N", help="How many tokens to generate after the prompt.")] = 8
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="X",
            help="The relative error that counts as a difference. By default it follows the dtype and the policy.",
        ),
    ] = None
    dtype: Dtype = "float32"
    device: Device = "cpu"
    as_json: AsJson = False


@app.command("conformance", cls=Command)
@dataclass(frozen=True, kw_only=True)
class ConformanceOptions:
    """Test that a policy keeps the rules, such as one you wrote.

    Needs no model, but needs hypothesis. Exits with 1 if a check fails, or if all are skipped.

    \b
    Example:
      kvplugins conformance 'kivi(bits=2)'
    """

    specs: Annotated[
        list[str] | None,
        typer.Argument(metavar="SPEC", help="What to check. A policy's bare name stands for its example specs."),
    ] = None
    every: Annotated[bool, typer.Option("--all", help="Check every installed policy.")] = False
    keyword: Annotated[str, typer.Option("-k", metavar="TEXT", help="Run only checks whose names contain this.")] = ""
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="Also check on this model, given by its Hub id or its folder."),
    ] = None
    dtype: Dtype = "auto"
    device: Device = "cpu"
    as_json: AsJson = False


@app.command("new", cls=Command)
@dataclass(frozen=True, kw_only=True)
class NewOptions:
    """Start a package for a policy of your own.

    Writes the folder ./kvplugins-NAME, with a working policy to edit and its test. Never overwrites.

    \b
    Example:
      kvplugins new my-idea --kind score
    """

    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of the new policy.")]
    kind: Annotated[
        Literal["codec", "score", "part"],
        typer.Option(
            help="codec: compresses the tokens. score: chooses which tokens stay. "
            "part: stores a layer's keys and values all by itself."
        ),
    ] = "codec"


@app.command("serve", cls=ServeCommand)
@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """Serve a model through the OpenAI API, reusing prefixes.

    Requests that start alike, such as the turns of a chat, compute their common start only once.

    This is 'transformers serve' under a policy, and takes that command's options too, such as --host, --port,
    --device, --dtype and --max-model-len: see 'transformers serve --help'. It refuses those for continuous batching,
    compiling, decisions and unloading.

    \b
    Example:
      kvplugins serve Qwen/Qwen3-0.6B --policy kivi --cache-size 4GiB --port 8000
    """

    context: typer.Context
    model: Model
    policy: Annotated[str | None, policy_option("Such as 'kivi(bits=2)'. By default the model's own, else auto.")] = (
        None
    )
    cache_size: Annotated[str, typer.Option(metavar="SIZE", help="Memory for the prefixes that are kept.")] = "2GiB"
    spill_to: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A folder for prefixes that leave memory. They also outlast a restart."),
    ] = None
    disk_size: Annotated[str, typer.Option(metavar="SIZE", help="The most that --spill-to holds.")] = "16GiB"

    @property
    def passed_on(self) -> dict[str, Any]:
        """The value of each option of `transformers serve`, by its name in Python."""
        return self.context.meta[PASSED_ON]


@app.command("eval", cls=Command)
@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """Score policies on benchmark tasks, side by side.

    The tasks are those of EleutherAI's lm-eval harness, which must be installed. 'lm-eval ls tasks' lists them.

    \b
    Example:
      kvplugins eval Qwen/Qwen3-0.6B -p auto kivi --tasks wikitext --limit 10
    """

    model: Model
    tasks: Annotated[
        list[str], typer.Option(metavar="NAMES", help="Tasks, groups, patterns or YAML files, with commas between.")
    ]
    policy: Annotated[list[str] | None, policy_option("One or more specs to score. By default auto.")] = None
    more: MoreSpecs = None
    include_path: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder of your own task files.")] = None
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only so many documents of each task.")] = None
    num_fewshot: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Solved examples in each prompt. By default the task's.")
    ] = None
    chat: Annotated[
        bool, typer.Option("--chat", "--apply-chat-template", help="Put each prompt in the model's chat template.")
    ] = False
    metadata: Annotated[
        str | None, typer.Option(metavar="JSON", help='Settings for the tasks, such as {"max_seq_lengths": [4096]}.')
    ] = None
    max_length: Annotated[
        int | None,
        token_count("--max-length", "Longer requests lose their start. By default the model's length.", least=2),
    ] = None
    dtype: Dtype = "auto"
    device: Device = "cpu"
    as_json: AsJson = False
