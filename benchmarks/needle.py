"""Writes a task for `kvplugins eval` that needs the context: a code word, other sentences, then the question.

python benchmarks/needle.py tasks && kvplugins eval MODEL -p auto kivi --tasks needle --include-path tasks
"""

import json
import random
import sys
from pathlib import Path

DOCUMENTS, SENTENCES, CHOICES = 20, 24, 4
WORDS = ["apple", "river", "candle", "tiger", "window", "marble", "engine", "forest", "pepper", "violin", "rocket"]
PEOPLE = ["The baker", "A sailor", "Our teacher", "The mayor", "A child", "The doctor"]
DEEDS = ["walked to the market", "came home late", "wrote a letter", "waited for the bus", "painted the door"]
TIMES = ["on Monday", "after lunch", "in the rain", "last week", "at noon"]


def document(draw):
    choices, answer = draw.sample(WORDS, CHOICES), draw.randrange(CHOICES)
    sentences = [f"{draw.choice(PEOPLE)} {draw.choice(DEEDS)} {draw.choice(TIMES)}." for _ in range(SENTENCES)]
    sentences.insert(SENTENCES // 4, f"The secret word is {choices[answer]}.")
    return {"text": " ".join([*sentences, "As I said, the secret word is"]), "choices": choices, "answer": answer}


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    draw, data = random.Random(0), folder.resolve() / "needle.jsonl"
    data.write_text("".join(json.dumps(document(draw)) + "\n" for _ in range(DOCUMENTS)))
    task = {
        "task": "needle",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "needle.yaml").write_text(json.dumps(task, indent=2))  # JSON is YAML


if __name__ == "__main__":
    write(Path(sys.argv[1] if len(sys.argv) > 1 else "tasks"))
