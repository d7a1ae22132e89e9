"""A chat loop that computes only each new message. Usage: python chat.py [MODEL]"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import kvplugins

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
session = kvplugins.Session(AutoModelForCausalLM.from_pretrained(name), "kivi")
messages = []

print("Type a message. Ctrl-D ends the chat.")
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    output = session.generate(**inputs, max_new_tokens=64, streamer=streamer)
    length = inputs["input_ids"].shape[1]
    messages.append({"role": "assistant", "content": tokenizer.decode(output[0, length:], skip_special_tokens=True)})
    print(f"[reused {session.reused} of {length} tokens]")
