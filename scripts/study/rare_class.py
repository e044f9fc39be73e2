"""A large dataset with one rare class, resampled from public datasets of short texts."""

from pathlib import Path

import numpy as np
import pandas as pd

from cotrain.data.task import Dataset, Split
from cotrain.types import Example

RARE_CLASS = "spam"
_CLASSES = "banking", "trivia", "personal", RARE_CLASS
_RARE_FRACTION = 0.005
_ROW_COUNTS = {"train": 50_000, "test": 6_000}


def create_rare_class_dataset(data_directory: Path) -> Dataset:
    """Return rows of banking77, trec and sms_spam, classed by source. Each split draws on its namesake."""
    return Dataset(_CLASSES, *(_create_split(data_directory, name) for name in _ROW_COUNTS))


def _create_split(data_directory: Path, name: str) -> Split:
    banking, trivia, messages = (
        pd.read_json(data_directory / task / f"{name}.jsonl", lines=True).drop_duplicates("text")
        for task in ("banking77", "trec", "sms_spam")
    )
    is_rare, rare_count = messages["label"] == RARE_CLASS, round(_RARE_FRACTION * _ROW_COUNTS[name])
    sources = banking, trivia, messages[~is_rare]
    common = pd.concat(source.assign(label=index) for index, source in enumerate(sources))
    rows = pd.concat(
        [
            common.sample(_ROW_COUNTS[name] - rare_count, replace=True, random_state=0),
            messages[is_rare].sample(rare_count, random_state=0).assign(label=len(sources)),
        ]
    ).sample(frac=1, random_state=0)
    # The sampler merges equal texts, so the row number keeps the resampled ones distinct.
    examples = [Example(index, {"text": f"{text} {index}"}) for index, text in enumerate(rows["text"])]
    return Split(examples, np.array(rows["label"]))
