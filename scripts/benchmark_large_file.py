"""Time each stage from a large file to an exported classifier, from a cold cache.

    COTRAIN_DATA=DIRECTORY python scripts/benchmark_large_file.py [--rows N] [--words N] [OVERRIDE...]

The file holds distinct texts from the public datasets in DIRECTORY; the task is to classify their type.
If --rows exceeds their count, they are repeated with a numeric suffix.
"""

import argparse
import csv
import json
import os
import random
import tempfile
from datetime import datetime
from pathlib import Path

from benchmarks.timing import time_command

LABELS = {
    "banking77": "bank support request",
    "sst2": "film review",
    "agnews": "news story",
    "sms_spam": "text message",
    "trec": "trivia question",
    "boolq": "trivia question",
}
STAGES = {  # keyed by the log message that starts the stage
    "prompts to score": "language model",
    "new output layer": "encoder on the sample, and co-training",
    "labels the other": "labelling the other rows",
}


def write_dataset(path: Path, row_count: int, max_words: int | None) -> None:
    text_labels = {}
    for name, label in LABELS.items():
        for split in sorted(Path(os.environ["COTRAIN_DATA"], name).glob("*.jsonl")):
            for row in map(json.loads, split.read_bytes().splitlines()):
                text_labels[" ".join((row.get("text") or row["question"]).split()[:max_words])] = label
    distinct = random.Random(0).sample(list(text_labels.items()), len(text_labels))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("text", "label"))
        for row in range(row_count):
            repetition, index = divmod(row, len(distinct))
            text, label = distinct[index]
            writer.writerow((f"{text} {repetition}" if repetition else text, label))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="for `cotrain run`")
    parser.add_argument("--rows", type=int, default=50_000, metavar="N", help="default: %(default)s")
    parser.add_argument("--words", type=int, metavar="N", help="truncate each text to N words")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["COTRAIN_CACHE"] = f"{directory}/cache"
        write_dataset(Path(directory, "rows.csv"), options.rows, options.words)
        labels = ",".join(dict.fromkeys(LABELS.values()))
        job = "dataset=file", f"dataset.path={directory}/rows.csv", f"dataset.labels=[{labels}]"
        results = {"run": time_command("run", *job, *options.overrides, f"run_dir={directory}/run")}
        ended = datetime.now()
        results["export"] = time_command("export", f"{directory}/run", f"{directory}/model")
        lines = Path(directory, "run/run.log").read_text(encoding="utf-8").splitlines()
    starts = {
        stage: datetime.fromisoformat(line[:19])
        for line in lines
        for message, stage in STAGES.items()
        if message in line
    }
    for (stage, start), end in zip(starts.items(), [*list(starts.values())[1:], ended], strict=True):
        print(f"  {stage}: {(end - start).total_seconds():.0f} s")
    for command, (seconds, peak_gb) in results.items():
        print(f"cotrain {command}: {seconds:.0f} s, peak {peak_gb:.1f} GB")


if __name__ == "__main__":
    main()
