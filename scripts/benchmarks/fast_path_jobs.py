"""The jobs that benchmark_fast_paths.py times. Models are loaded, and rows tokenized, before the timing."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.jobs import plan_job
from cotrain.experiment.planning import RunPlan
from cotrain.runtime.checkpoints import find_checkpoint, silence_transformers
from cotrain.views.encoder.network import Encoder
from cotrain.views.encoder.trainable_layers import TrainableLayers

Job = Callable[[], None]

ROW_COUNTS = {"trec": 32, "boolq": 8}
_DEBERTA = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_biased_input": False}
FIRST_TOKEN_MODELS = {  # model type: config settings
    "bert": {},
    "mpnet": {},
    "distilbert": {},
    "deberta": _DEBERTA,
    "deberta-v2": {**_DEBERTA, "position_buckets": 256, "share_att_key": True},
}
_HIDDEN_SIZE, _SOFT_PROMPT_LENGTH, _TRAINING_BATCH_SIZE, _MAX_TOKENS = 768, 20, 8, 256
_TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"


@cache
def _plan_pool(work_directory: Path, dataset: str, overrides: str = "lm=flan_t5_small") -> RunPlan:
    data = f"dataset={dataset}", f"dataset.limit={ROW_COUNTS[dataset]}", "dataset.test_limit=1"
    return plan_job(work_directory, *data, *overrides.split(), "prompts.count=1", "schedule.rounds=0")


def create_scoring_job(overrides: str, work_directory: Path, dataset: str, is_training: bool = False) -> Job:
    """Score one prompt on the pool; with `is_training`, compute a soft prompt's gradient on one batch."""
    source = _plan_pool(work_directory, dataset, overrides).source
    scorer = replace(source.lm.scorer)  # a copy, which loads its own model
    questions = source.list_questions()[: _TRAINING_BATCH_SIZE if is_training else ROW_COUNTS[dataset]]
    _, rows = scorer.encode(questions)
    tree, soft_prompt = scorer.build_answer_tree(questions[0].prompt.answers), None
    if is_training:
        soft_prompt = torch.randn(_SOFT_PROMPT_LENGTH, scorer.model.config.hidden_size, requires_grad=True)
    batches = scorer.split_batches(rows, tree, saved_tokens=scorer.count_saved_tokens(questions[0]))

    @torch.set_grad_enabled(is_training)
    def score_batches() -> None:
        for batch in batches:
            answers = scorer.score([rows[index] for index in batch], tree, soft_prompt).answers
            if is_training:
                answers[:, 0].sum().backward()

    return score_batches


def create_encoding_job(model: str, work_directory: Path, dataset: str) -> Job:
    """Compute the pool's sentence embeddings."""
    plan = _plan_pool(work_directory, dataset)
    encoder = Encoder(find_checkpoint(model, work_directory), plan.hardware, "mean", 0, _MAX_TOKENS)
    rows = encoder.tokenize(plan.source.pool)

    def encode_batches() -> None:
        for batch in encoder.split_batches(rows):
            encoder.run_frozen_layers(rows, batch)

    encode_batches()  # loads the weights
    return encode_batches


def create_last_layer_job(model_type: str, work_directory: Path, dataset: str) -> Job:
    """Compute the gradients of one random-weight layer of the base size and its classification head."""
    plan, directory = _plan_pool(work_directory, dataset), work_directory / model_type
    if not directory.exists():
        settings = {"num_hidden_layers": 1, "vocab_size": 8, **FIRST_TOKEN_MODELS[model_type]}
        shape = {
            "hidden_size": _HIDDEN_SIZE,
            "num_attention_heads": 12,
            "intermediate_size": 4 * _HIDDEN_SIZE,
        }
        config = transformers.AutoConfig.for_model(model_type, **settings, **shape)
        with silence_transformers():
            transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(directory)
            transformers.AutoTokenizer.from_pretrained(_TOKENIZER).save_pretrained(directory)
    encoder = Encoder(find_checkpoint(str(directory), work_directory), plan.hardware, "head", 1, _MAX_TOKENS)
    lengths, layers = (
        encoder.tokenize(plan.source.pool).lengths,
        encoder.create_trainable_layers(None).train(),
    )
    mask = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None])
    hidden = torch.randn(*mask.shape, _HIDDEN_SIZE)
    return lambda: layers(hidden, mask)[0][:, 0].sum().backward()


def create_reference_layers(*arguments: Any) -> TrainableLayers:
    return TrainableLayers(*arguments[:-1], fast_path=False)
