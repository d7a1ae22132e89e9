"""Generate, append fixed text, generate again, on a model without a KV cache. Usage: python rwkv_append.py [MODEL]"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvplugins

name = sys.argv[1] if len(sys.argv) > 1 else "RWKV/rwkv-4-169m-pile"
tokenizer = AutoTokenizer.from_pretrained(name)
session = kvplugins.Session(AutoModelForCausalLM.from_pretrained(name))

ids = torch.empty(1, 0, dtype=torch.long)
for fixed in ("A character for a story.\nName:", "\nJob:", "\nHome town:"):
    ids = torch.cat([ids, tokenizer(fixed, add_special_tokens=False, return_tensors="pt").input_ids], 1)
    length = ids.shape[1]
    ids = session.generate(ids, max_new_tokens=4, repetition_penalty=1.2)
    print(f"[reused {session.reused} of {length} tokens]")
print(tokenizer.decode(ids[0]))
