"""Factories of small test objects with explicit settings."""

from functools import partial

import numpy as np
import torch

from cotrain.types import Example, Lesson
from cotrain.views.training import Training


def create_training(lr=0.01, **overrides):
    settings = {
        "optimizer": partial(torch.optim.AdamW, lr=lr),
        "batch_size": 4,
        "epochs": 0,
        "min_steps": 6,
        "max_steps": None,
        "warmup": 0,
        "decay": True,
        "clip": None,
        "balance": 0,
        "check_every": 2,
        "keep_best": False,
        "patience": None,
    }
    return Training(**settings | overrides)


def create_examples(texts):
    return [Example(index, {"text": text}) for index, text in enumerate(texts)]


def create_lesson(labels, class_count, held_out=0):
    rows = np.arange(len(labels))
    return Lesson(rows[held_out:], rows[:held_out], np.eye(class_count, dtype=np.float32)[labels])
