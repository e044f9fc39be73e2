"""Write small runs, exports and a reply cache in the current formats, for later releases to open.

    python -m tests.stored.make tests/stored/NAME

Add a directory whenever a format number increases. Never change an existing one.
"""

import csv
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

import cotrain
from tests.conftest import COMMAND
from tests.mock_endpoint import MockEndpoint, create_token_reply

# Only the emoji gives the class, so the default run selects the n-gram student.
ROWS = {
    f"my {noun} is {adjective} {emoji}": label
    for noun, adjective, (label, emoji) in itertools.product(
        ["order", "parcel", "card", "invoice", "refund", "account"],
        ["late", "wrong", "missing", "here", "fine", "new"],
        {"delivery": "📦", "billing": "💳"}.items(),
    )
}


def create_reply(call):
    label = next((label for text, label in ROWS.items() if text in call.text), None)
    return create_token_reply({name: 0.98 if name == label else 0.02 for name in ("delivery", "billing")})


def write_tiny_encoder(directory):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*" ".join(ROWS).split()})]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(words), max_position_embeddings=18, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def main(output_directory):
    output_directory.mkdir()
    with TemporaryDirectory() as work_directory, MockEndpoint(create_reply) as server:
        os.chdir(work_directory)
        with Path("tickets.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows([("text", "gold"), *ROWS.items()])
        write_tiny_encoder("tiny")
        job = [
            *("dataset=file", "dataset.path=tickets.csv", "dataset.test_path=tickets.csv"),
            *("dataset.label=gold", "dataset.labels=[delivery,billing]"),
            *("lm=openai", f"lm.base_url={server.base_url}", "lm.model=mock", "cache_dir=cache"),
            *("prompts.templates={{ input }} Which team?", "data_dir=null"),
        ]
        for overrides in (
            "students.fine_tuned=null run_dir=run",
            "encoder=fine_tuned_minilm encoder.model=tiny encoder.train.optimizer.lr=0.01 run_dir=tiny_run",
        ):
            subprocess.run([COMMAND, "run", *job, *overrides.split()], check=True)
        cotrain.load("run").export("ngram_export")
        cotrain.load("tiny_run").export("export")
        names = "run", "export", "ngram_export"
        probs = {name: cotrain.load(name).predict_proba(list(ROWS)).round(4).tolist() for name in names}
        for name in names:
            shutil.copytree(name, output_directory / name, ignore=shutil.ignore_patterns(".lock"))
        for name in ("tickets.csv", "cache/replies.sqlite"):
            shutil.copy(name, output_directory)
        (output_directory / "expected.json").write_text(json.dumps({"job": job, **probs}) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
