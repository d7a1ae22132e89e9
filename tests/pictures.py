"""Tiny random models that take images, and prompts for them. Each lays out its pixels in another way."""

from functools import cache

import torch
import transformers

IMAGE, START, END = 120, 121, 122
TEXT = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.1}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}}
QWEN = {"depth": 2, "num_heads": 2, "patch_size": 2, "spatial_merge_size": 2, "temporal_patch_size": 1}
QWEN3 = QWEN | {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 64, "num_position_embeddings": 16}
MARKS = {"image_token_id": IMAGE, "video_token_id": 123, "vision_start_token_id": START, "vision_end_token_id": END}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
DELTA |= {"rope_parameters": MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}

CONFIGS = {
    "llava": {"text_config": TEXT, "vision_config": VISION, "image_token_index": IMAGE},
    "idefics3": {"text_config": TEXT, "vision_config": VISION, "image_token_id": IMAGE, "scale_factor": 1},
    "gemma3": {"text_config": TEXT | SLIDING, "vision_config": VISION, "image_token_index": IMAGE}
    | {"mm_tokens_per_image": 4},
    "mistral3": {"text_config": TEXT | {"model_type": "mistral"}, "image_token_index": IMAGE, "spatial_merge_size": 1}
    | {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 8}},
    "qwen2_vl": {"text_config": TEXT | MROPE, "vision_config": QWEN | {"embed_dim": 16, "hidden_size": 64}} | MARKS,
    "qwen3_vl": {"text_config": TEXT | MROPE, "vision_config": QWEN3 | {"deepstack_visual_indexes": [0]}} | MARKS,
    "qwen3_5": {"text_config": TEXT | DELTA, "vision_config": QWEN3} | MARKS,
}


@cache
def vision_model(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight_name, weight in model.named_parameters():  # or some would hardly look at their images
        if weight.ndim > 1 and "embed_tokens" not in weight_name:
            torch.nn.init.normal_(weight, std=0.1)
    return model


def tower(model):
    return next(child for name, child in model.base_model.named_children() if name.startswith("vis"))


def prompt(name, *parts):
    """The model's inputs for one row. A part is a list of ids, or the seed of an image."""
    ids, pixels, grids = [], [], []
    for part in parts:
        if isinstance(part, list):
            ids += part
            continue
        generator = torch.Generator().manual_seed(part)
        if name.startswith("qwen"):
            grids.append([1, 4, 6] if part % 2 else [1, 6, 4])
            pixels.append(torch.randn(24, 12, generator=generator))
            ids += [START, *[IMAGE] * 6, END]
        else:
            pixels.append(torch.randn(1, 3, 8, 8, generator=generator))
            ids += [IMAGE, IMAGE, START, IMAGE, IMAGE, END] if name == "mistral3" else [START, *[IMAGE] * 4, END]
    ids = torch.tensor([ids])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if pixels:
        inputs["pixel_values"] = torch.cat(pixels)[None] if name == "idefics3" else torch.cat(pixels)
    if grids:
        inputs["image_grid_thw"] = torch.tensor(grids)
    if name.startswith("qwen"):
        inputs["mm_token_type_ids"] = (ids == IMAGE).long()
    if name == "gemma3":
        inputs["token_type_ids"] = (ids == IMAGE).long()
    if name == "mistral3" and pixels:
        inputs["image_sizes"] = torch.tensor([[8, 8]] * len(pixels))
    return inputs
