"""All that depends on the version of transformers. The other files are written for the latest one.

In order: which release this is; where its private things are; what it says about a model's layers; and the shims that
make an older release call a cache as the latest does. A shim is put in place at import, and only if it is needed.
"""

import copy
import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from functools import reduce, wraps
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from torch import Tensor

from .._architecture import Layer
from .._errors import KVPluginsError
from .._plan import Plan

Function = Callable[..., Any]
_Class = TypeVar("_Class", bound=type)

# Releases

SUPPORTED = "transformers >= 5.5 (tested up to 5.27)"


class Feature(NamedTuple):
    """Something that works only from a release on."""

    name: str
    since: str


_LIBRARY = Feature("kvplugins", "5.5")
# Earlier, a mask without padding is dropped, so flash attention would read the empty slots.
FLASH_ON_FIXED_SHAPES = Feature("Flash attention on a static cache", "5.13")
# Earlier, a draft model's cache is cropped to a length that may be 0, or by too few tokens.
DRAFT_CACHE = Feature("A kvplugins cache for a draft model", "5.16")
# Earlier, no chunk can be given just the images that it has the tokens of.
_CHUNKED_IMAGES = Feature("prefill_chunk_size on a prompt with images", "5.23")
SERVE = Feature("kvplugins serve", "5.25")
# Earlier, such models reach into the stock cache's layers, or keep their state to themselves.
_RECURRENT = Feature("A model with recurrent or convolution layers", "5.25")
_INDEXED = Feature("A model with indexed attention", "5.25")
_COMPRESSED = Feature("A model with compressed attention", "5.26")
# Earlier, the attention of a few models is not always causal, so that no cache can stand for their past.
_CAUSAL = Feature("This model", "5.18")


def _numbers(version: str) -> list[int]:
    """The major and the minor number. A build on the way to a release counts as that release."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _is_before(release: str, version: str | None = None) -> bool:
    return _numbers(version or transformers.__version__) < _numbers(release)


def require(feature: Feature) -> None:
    """Raise if the installed transformers is too old for it."""
    if _is_before(feature.since):
        raise KVPluginsError(
            f"{feature.name} needs transformers {feature.since} or later, and this is {transformers.__version__}. "
            f'Run pip install -U "transformers>={feature.since}".'
        )


require(_LIBRARY)

# Places and names. A place is a module of transformers and a dotted name in it.

_LAYER_TYPES = ("cache_utils", "get_layer_types_and_kwargs")
_COLLECTOR = ("utils.output_capturing", "_active_collector")
_PREFILL = ("generation.utils", "GenerationMixin._prefill")
_SPECULATION = ("generation.utils", "GenerationMixin._assisted_decoding")
_ATTENTION_FUNCTIONS = {
    "sdpa": ("integrations.sdpa_attention", "sdpa_attention_forward"),
    "flash": ("integrations.flash_attention", "flash_attention_forward"),
    "flex": ("integrations.flex_attention", "flex_attention_forward"),
}
_NEEDED = (_LAYER_TYPES, _COLLECTOR, *_ATTENTION_FUNCTIONS.values())
_ADDED_IN = {_LAYER_TYPES: "5.14", ("masking_utils", "create_compression_mask"): "5.26"}


def locate(module: str, name: str) -> tuple[Any, str]:
    """The owner of a dotted name in a module of transformers, and the attribute that holds it."""
    *path, attribute = name.split(".")
    try:
        owner = reduce(getattr, path, import_module(f"transformers.{module}"))
        getattr(owner, attribute)
    except (ImportError, AttributeError) as error:
        raise KVPluginsError(
            f"transformers {transformers.__version__} has no {module}.{name}. Install {SUPPORTED}."
        ) from error
    return owner, attribute


def _get(place: tuple[str, str]) -> Any:
    return getattr(*locate(*place))


def should_have(module: str, name: str) -> bool:
    """False for a place that came with a later release."""
    return not _is_before(_ADDED_IN.get((module, name), _LIBRARY.since))


def check_version() -> None:
    """Raise if this transformers lacks something that we call."""
    for place in _NEEDED:
        if should_have(*place):
            locate(*place)


def _name_of_the_cache() -> str:
    prepare = _get(("generation.utils", "GenerationMixin.prepare_inputs_for_generation"))
    return "cache" if "cache" in inspect.signature(prepare).parameters else "past_key_values"


CACHE = _name_of_the_cache()
"""The name of the cache among a model's arguments and outputs. It was `past_key_values` before 5.24."""


def prompt_length(generation_config: Any, mask: Tensor | None) -> int | None:
    """The length of `generate`'s mask. From 5.18, one without padding is dropped, and only its length is kept."""
    return getattr(generation_config, "_mask_length", None) if mask is None else mask.shape[1]


def max_cache_len(generation_config: Any) -> int:
    """The room that a call asks for, or 0. The option came with 5.13."""
    return getattr(generation_config, "max_cache_len", None) or 0


def attention_functions() -> dict[str, Function]:
    """transformers' own attention functions, under our names for them."""
    return {name: _get(place) for name, place in _ATTENTION_FUNCTIONS.items()}


def output_collector() -> Any:
    """A context variable: None, or a dict whose keys are the optional outputs that the running forward collects."""
    return _get(_COLLECTOR)


def is_collecting_hook(hook: object) -> bool:
    """Whether this forward hook is one by which transformers fills `output_collector`."""
    return getattr(hook, "__module__", None) == f"transformers.{_COLLECTOR[0]}"


def collects_outputs(function: Function) -> bool:
    """Whether the model file that defines this function gets its optional outputs through `output_collector`."""
    return "capture_outputs" in function.__globals__


# Layers

_NEEDED_BY_KIND = {
    **dict.fromkeys(["linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"], _RECURRENT),
    **dict.fromkeys(["indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention"], _INDEXED),
    **dict.fromkeys(["compressed_sparse_attention", "heavily_compressed_attention"], _COMPRESSED),
}
# In older releases, the layer types of these do not tell.
_NEEDED_BY_MODEL_TYPE = {
    **dict.fromkeys(["recurrent_gemma", "rwkv", "xlstm"], _RECURRENT),
    "glm_moe_dsa": _INDEXED,
    "qwen4_exp_text": _COMPRESSED,  # its indexer pools groups of tokens
    **dict.fromkeys(["big_bird", "doge", "megatron-bert", "rembert", "roformer"], _CAUSAL),
}
# Earlier, these fail on the mask that `generate` makes for fixed shapes.
_FIXED_SHAPES_SINCE = {"bloom": "5.21", "git": "5.18", "llama4": "5.20", "llama4_text": "5.20"}
_WINDOW_FIELDS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_CACHES_LATENTS = "5.15"  # earlier, latent attention caches the keys and values that it has expanded
_PACKS_INDEXERS = "5.26"  # earlier, an indexer caches an entry for each column, padding included


class LayerType(NamedTuple):
    kind: str
    window: int | None


def layer_types(decoder: Any) -> list[LayerType]:
    """The layers of a decoder's config, as transformers' own caches see them. Empty if it has no layer count."""
    try:
        if _is_before("5.23"):
            return _older_layer_types(decoder)
        kinds, options = _get(_LAYER_TYPES)(decoder)
    except AttributeError:
        return []
    return [LayerType(kind, option.get("sliding_window")) for kind, option in zip(kinds, options)]


def _older_layer_types(decoder: Any) -> list[LayerType]:
    """Those releases have no function for it, or one that leaves out the layers that share another's cache."""
    configs = getattr(decoder, "per_layer_config", None) or [decoder] * decoder.num_hidden_layers
    kinds = getattr(decoder, "layer_types", None) or [_implied_kind(config) for config in configs]
    first_sharing = len(kinds) - (getattr(decoder, "num_kv_shared_layers", None) or 0)
    types = []
    for index, (kind, config) in enumerate(zip(kinds, configs)):
        if index >= first_sharing:
            types.append(LayerType("dummy", None))
        elif kind in _WINDOW_FIELDS:
            types.append(LayerType(kind, getattr(config, _WINDOW_FIELDS[kind])))
        else:
            types.append(LayerType("full_attention" if kind == "attention" else kind, None))
    return types


def _implied_kind(config: Any) -> str:
    windowed = (kind for kind, field in _WINDOW_FIELDS.items() if getattr(config, field, None) is not None)
    return next(windowed, "full_attention")


def check_model(decoder: Any, types: list[LayerType]) -> None:
    """Raise if a model with these layers needs a later release."""
    needs = [_NEEDED_BY_KIND.get(kind) for kind, _ in types] + [_NEEDED_BY_MODEL_TYPE.get(decoder.model_type)]
    if latest := max(filter(None, needs), key=lambda feature: _numbers(feature.since), default=None):
        require(latest)


def check_fixed_shapes(config: Any) -> None:
    """Raise if `generate` needs a later release to run this model on fixed-shape buffers."""
    if since := _FIXED_SHAPES_SINCE.get(config.model_type):
        require(Feature(f"A static cache on {config.model_type}", since))


def with_cached_sizes(config: Any, layer: Layer) -> Layer:
    """The adapters give a layer of latent attention the sizes of its latent, which older releases do not cache."""
    if not _is_before(_CACHES_LATENTS):
        return layer
    decoder = config.get_text_config(decoder=True)
    if (layer.heads, layer.key_dim) != (1, getattr(decoder, "kv_lora_rank", None)):
        return layer
    key_dim = decoder.qk_nope_head_dim + decoder.qk_rope_head_dim
    return replace(layer, heads=decoder.num_attention_heads, key_dim=key_dim, value_dim=decoder.v_head_dim)


def cached_form_difference(config: Any, version: str | None) -> str | None:
    """Why this release cannot go on with what a model cached under `version`. None stands for 5.26 or 5.27."""
    version, installed = version or "5.26", transformers.__version__
    decoder = config.get_text_config(decoder=True)
    changes = []
    if getattr(decoder, "kv_lora_rank", None):
        changes.append(_CACHES_LATENTS)
    if any(kind == "indexed_attention" for kind, _ in layer_types(decoder)):
        changes.append(_PACKS_INDEXERS)
    for release in changes:
        if _is_before(release) != _is_before(release, version):
            return f"it ran under transformers {version:.20}, and cached other tensors than under {installed}"
    return None


# Shims. They act only on calls that are given one of our caches.


def _is_ours(cache: object) -> bool:
    return isinstance(getattr(cache, "plan", None), Plan)


def taking_cache_by_its_new_name(function: Function) -> Function:
    """Before 5.24, a model's `**kwargs` would swallow `cache=`, and it would run on a new stock cache."""
    if CACHE == "cache":
        return function

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _is_ours(kwargs.get("cache")):
            if kwargs.get(CACHE) is not None:
                raise KVPluginsError(f"The call got both cache= and {CACHE}=. Pass only one of them.")
            kwargs[CACHE] = kwargs.pop("cache")
        return function(*args, **kwargs)

    return wrapper


def leaving_no_keys_behind(model_call: Function) -> Function:
    """In 5.5, Gemma hangs the keys that its layers share on the cache, where they would stay alive and be copied."""
    if not _is_before("5.6"):
        return model_call

    @wraps(model_call)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return model_call(*args, **kwargs)
        finally:
            if not torch.compiler.is_compiling() and _is_ours(cache := kwargs.get(CACHE)):
                vars(cache).pop("shared_layers", None)

    return wrapper


def with_older_methods(cache_class: _Class) -> _Class:
    """Give our cache the methods that an older release calls, with the meaning that they have there."""
    cls: Any = cache_class
    if _is_before("5.13"):
        cls.get_max_cache_shape = _get_max_cache_shape
    if _is_before("5.14"):
        cls.is_cropped_to_lengths = False
        cls.crop = _taking_lengths(cls.crop)
    if _is_before(_PACKS_INDEXERS):
        cls.update_indexer = _update_indexer
    if _is_before("5.26"):
        cls.get_recurrent_states_to_keep = _asking_for_one_more(cls.get_recurrent_states_to_keep)
    return cache_class


def _get_max_cache_shape(cache: Any, layer_idx: int = 0) -> int:
    return cache.layers[layer_idx].get_max_length()


def _taking_lengths(crop: Function) -> Function:
    """Speculation gives `crop` the length to keep. For all other callers, it means the same in every release."""

    @wraps(crop)
    def wrapper(cache: Any, tokens_to_remove: int) -> None:
        if cache.is_cropped_to_lengths and tokens_to_remove > 0:
            tokens_to_remove = min(tokens_to_remove - cache.get_seq_length(), 0)
        crop(cache, tokens_to_remove)

    return wrapper


def _update_indexer(cache: Any, keys: Tensor, layer_idx: int) -> Tensor:
    """`keys` are `[batch, tokens, dim]`. Counting padding as tokens leaves each of them in its column."""
    rows, tokens, _ = keys.shape
    seen = cache.layers[layer_idx].parts["index"].seen + tokens
    counts = torch.arange(seen + 1, device=keys.device).expand(rows, -1)
    return cache.update_compressed_states(keys, layer_idx, counts, tokens)


def _asking_for_one_more(states_to_keep: Function) -> Function:
    """In 5.25, a model hands over the states after its drafted tokens, but not the one before them."""

    @wraps(states_to_keep)
    def wrapper(*args: Any, **kwargs: Any) -> int:
        count = states_to_keep(*args, **kwargs)
        return count + 1 if count else 0

    return wrapper


def generation_shims() -> list[tuple[Any, str, Function]]:
    """The methods to wrap in this release: the owner of each, its name, and our function that wraps it."""
    shims: list[tuple[Any, str, Function]] = []
    if _is_before("5.15"):
        shims.append((*locate(*_SPECULATION), _recording_while_speculating))
    if _is_before("5.23"):
        shims.append((*locate(*_PREFILL), _feeding_only_new_chunks))
    return shims


def _recording_while_speculating(speculate: Function) -> Function:
    """Later releases have the cache record its past, and crop it after every step, if only by 0 tokens."""

    @wraps(speculate)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not _is_ours(given := kwargs.get(CACHE)):
            return speculate(*args, **kwargs)
        cache: Any = getattr(given, "self_attention_cache", given)

        def end_step(ids: Tensor, *args: Any, **others: Any) -> Tensor:
            cache.crop(0)
            return ids.new_zeros(len(ids), dtype=torch.bool)

        # Stopping criteria are the one thing of the caller's that runs between two steps.
        kwargs["stopping_criteria"] = transformers.StoppingCriteriaList([end_step, *kwargs["stopping_criteria"]])
        cache.activate_past_recording()
        cache.is_cropped_to_lengths = True
        try:
            return speculate(*args, **kwargs)
        finally:
            vars(cache).pop("is_cropped_to_lengths")

    return wrapper


_BY_COLUMN = ("attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids")
_BY_DECODER_COLUMN = ("decoder_attention_mask", "decoder_position_ids")


def _feeding_only_new_chunks(prefill: Function) -> Function:
    """A chunked prefill feeds cached tokens again before 5.21, and may drop images before 5.23. A whole one is right.

    So each chunk gets a whole prefill of its own.
    """

    @wraps(prefill)
    def wrapper(model: Any, ids: Tensor, config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        cache: Any = model_kwargs.get(CACHE)
        size = config.prefill_chunk_size
        if not (size and _is_ours(cache)):
            return prefill(model, ids, config, model_kwargs, *args, **kwargs)
        by_column = _BY_DECODER_COLUMN if model.config.is_encoder_decoder else _BY_COLUMN
        mask = model_kwargs.get("decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask")
        is_whole_sequence = prompt_length(config, mask) == ids.shape[1]
        new_ids = ids[:, cache.get_seq_length() :] if is_whole_sequence else ids
        has_images = any(name.startswith("pixel_values") and x is not None for name, x in model_kwargs.items())
        if has_images and new_ids.shape[1] > size and not model.config.is_encoder_decoder:
            require(_CHUNKED_IMAGES)
        unchunked = copy.copy(config)
        unchunked.prefill_chunk_size = None
        later = new_ids.shape[1]
        for chunk in new_ids.split(size, 1):
            later -= chunk.shape[1]
            inputs = dict(model_kwargs)
            for name in by_column:
                if (columns := inputs.get(name)) is not None:
                    inputs[name] = columns[..., : columns.shape[-1] - later]
            output = prefill(model, chunk, unchunked, inputs, *args, **kwargs)
        return output

    return wrapper
