"""One rank of a tensor-parallel run. It writes the tokens of each spec, and how many heads its cache holds."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import kvplugins  # noqa: F401
from models import generate, tokens

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], tp_plan="auto")
outputs = {spec: generate(model, tokens(12), spec) for spec in sys.argv[2:]}
found = {spec: [output.sequences.tolist(), output.cache.layers[0].keys.shape[1]] for spec, output in outputs.items()}
Path(f"{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
torch.distributed.destroy_process_group()
