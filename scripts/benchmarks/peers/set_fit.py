"""SetFit: contrastive tuning of a sentence encoder, then a logistic regression."""

import tempfile
from typing import Any

import torch
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments, get_templated_dataset
from setfit.sampler import ContrastiveDataset
from transformers import PrinterCallback, logging, set_seed

from benchmarks.timing import OutputReader


def train_zero_shot(
    names: list[str], examples: int, batch_size: int, max_steps: int, test: list[str], seed: int, **model: Any
) -> OutputReader:
    """Train on sentences templated from the class names, for one epoch or `max_steps` if that is fewer."""
    data = get_templated_dataset(candidate_labels=names, sample_size=examples)
    pairs = len(ContrastiveDataset(list(data["text"]), list(data["label"]), multilabel=False))
    # SetFit takes `max_steps` as an exact count, and would repeat a shorter epoch.
    limit = max_steps if pairs > max_steps * batch_size else -1
    trainer = _train_model(_load_model(**model), data, batch_size=batch_size, max_steps=limit, seed=seed)
    return lambda: {
        "probs": _predict_probs(trainer.model, test),
        "steps": trainer.st_trainer.state.global_step,
        "epoch_steps": -(-pairs // batch_size),
    }


def train_student(
    rows: list[tuple[str, int]], pairs: int, batch_size: int, max_tokens: int, test: list[str], **model: Any
) -> OutputReader:
    """Train on `pairs` pairs of the labelled rows."""
    classifier = _load_model(**model)
    classifier.model_body.max_seq_length = max_tokens
    texts, labels = zip(*rows, strict=True)
    data = Dataset.from_dict({"text": texts, "label": labels})
    _train_model(classifier, data, batch_size=batch_size, max_steps=max(1, pairs // batch_size), seed=0)
    return lambda: classifier.predict(test, as_numpy=True, use_labels=False).tolist() if test else []


def _load_model(model: str, device: str, dtype: str, attention: str | None = None) -> SetFitModel:
    classifier = SetFitModel.from_pretrained(model, device=device)
    body = classifier.model_body
    if attention:
        body[0].auto_model.set_attn_implementation(attention)
    if dtype != "float32":  # SetFit's own `use_amp` means float16, which a CPU does not speed up
        body.forward = torch.autocast(body.device.type, getattr(torch, dtype))(body.forward)
    return classifier


def _train_model(classifier: SetFitModel, data: Dataset, seed: int, **settings: int) -> Trainer:
    set_seed(seed)
    logging.get_logger("setfit").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = TrainingArguments(
            output_directory,
            seed=seed,
            report_to="none",
            save_strategy="no",
            show_progress_bar=False,
            **settings,
        )
        trainer = Trainer(classifier, arguments, train_dataset=data)
        trainer.st_trainer.remove_callback(PrinterCallback)
        trainer.train()
    return trainer


def _predict_probs(classifier: SetFitModel, texts: list[str]) -> list[list[float]]:
    return classifier.predict_proba(texts, as_numpy=True, show_progress_bar=False).tolist()
