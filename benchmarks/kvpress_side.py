"""The kvpress half of `against_kvpress.py`, which starts it with the Python of an environment that has kvpress.

kvpress pins another version of transformers, so it cannot share our process. Each line on standard input is a JSON
object that names a method of `Session` under "command", beside its arguments. Each answer is one line of JSON.
"""

import argparse
import contextlib
import json
import sys
import time
from importlib.metadata import version

import kvpress
import torch
import transformers
from safetensors.torch import save_file


class Session:
    """A model and one cache. kvpress keeps AdaKV's mask on the model, so two caches could not take turns."""

    def __init__(self, model):
        self.model = model
        self.cache = None
        self.position = 0

    def versions(self):
        return {name: version(name) for name in ("kvpress", "torch", "transformers")}

    def prefill(self, tokens, press, keep, adaptive):
        """Start a new cache. `press` is the name of a class in kvpress, or None to keep every token."""
        compressing = contextlib.nullcontext()
        if press is not None:
            method = getattr(kvpress, press)(compression_ratio=1 - keep)
            if adaptive:
                method = kvpress.AdaKVPress(method)
            compressing = method(self.model)
        self.cache, self.position = transformers.DynamicCache(), len(tokens)
        with compressing:
            self.model(self._ids(tokens), past_key_values=self.cache, logits_to_keep=1)

    def predict(self, tokens, path):
        """Feed `tokens` one at a time, and save the log-probabilities `[tokens, vocab]` that follow them."""
        logits = torch.stack([self._step(token) for token in tokens])
        save_file({"log_probabilities": logits.log_softmax(-1)}, path)

    def step_seconds(self, tokens):
        times = []
        for token in tokens:
            start = time.perf_counter()
            self._step(token)
            times.append(time.perf_counter() - start)
        return times

    def _step(self, token):
        # Without `position_ids`, transformers would take the shortened cache's length for the position.
        output = self.model(self._ids([token]), past_key_values=self.cache, position_ids=self._ids([self.position]))
        self.position += 1
        return output.logits[0, -1].cpu()

    def _ids(self, numbers):
        return torch.tensor([numbers], device=self.model.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    answers = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # what a library prints must not pass for an answer
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        session = Session(model.to(options.device).eval())
        for line in sys.stdin:
            arguments = json.loads(line)
            command = getattr(session, arguments.pop("command"))
            print(json.dumps(command(**arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
