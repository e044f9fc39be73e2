"""Scoring answers at Llama-3.2-3B's shape, against length-sorted batches in transformers."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.agreement import compare_probabilities
from benchmarks.gpu.models import create_random_model
from benchmarks.jobs import plan_job
from cotrain.runtime.hardware import disable_cudnn_attention
from cotrain.types import normalised

_CASES = {
    "rte, four one-shot prompts": ("dataset=rte", "dataset.limit=600", "prompts.count=4", "prompts.shots=1"),
    "rte, zero-shot": ("dataset=rte", "dataset.limit=1000"),
    "agnews, zero-shot": ("dataset=agnews", "dataset.limit=1000"),
    "trec, zero-shot": ("dataset=trec", "dataset.limit=1000"),
}
_BATCH_SIZES = 64, 128


def measure_causal_scoring(work_directory: Path, models_directory: Path) -> dict[str, Any]:
    directory = create_random_model("llama_3b", models_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype="bfloat16", device_map="cuda")
    common = "lm=local", f"lm.model={directory}", "lm.any_case=false", "dataset.test_limit=1"
    results = {}
    for name, overrides in _CASES.items():
        source = plan_job(work_directory, *overrides, *common, "schedule.rounds=0").source
        lm, questions = source.lm, source.list_questions()
        by_text = dict(zip(lm.scorer.encode(questions)[0], questions, strict=True))
        lm.ask(questions[-8:])  # loads the model, and scores only content-free inputs
        started = time.perf_counter()
        replies = lm.ask([*by_text.values()])
        ours_seconds = time.perf_counter() - started
        score = partial(_score_with_transformers, model, tokenizer, questions[0].prompt.answers)
        score([*by_text][:8], 8)
        peer_timings = []
        for batch_size in _BATCH_SIZES:
            started = time.perf_counter()
            peer_probs = score([*by_text], batch_size)
            peer_timings.append(time.perf_counter() - started)
        results[name] = {
            "prompt_count": len(by_text),
            "ours_s": ours_seconds,
            "peer_s": min(peer_timings),
            "ratio": min(peer_timings) / ours_seconds,
            **compare_probabilities(normalised(np.array([reply.answers for reply in replies])), peer_probs),
        }
    return results


@torch.inference_mode()
@disable_cudnn_attention()
def _score_with_transformers(
    model: Any, tokenizer: Any, answers: Sequence[str], prompts: Sequence[str], batch_size: int
) -> np.ndarray:
    """One pass for each prompt and distinct answer prefix: all one-token answers share a pass."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    rows = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    answer_ids = tokenizer(list(answers), add_special_tokens=False)["input_ids"]
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    scores = torch.zeros(len(rows), len(answers), device="cuda")
    for start in range(0, len(rows), batch_size):
        indices, log_probs = order[start : start + batch_size], {}
        for column, token_ids in sorted(enumerate(answer_ids), key=lambda pair: -len(pair[1])):
            prefix = tuple(token_ids[:-1])
            if not (covering := [key for key in log_probs if key[: len(prefix)] == prefix]):
                sequences = [[*rows[index], *prefix] for index in indices]
                inputs = tokenizer.pad({"input_ids": sequences}, return_tensors="pt").to("cuda")
                logits = model(**inputs, logits_to_keep=len(token_ids), use_cache=False).logits
                log_probs[prefix], covering = logits.float().log_softmax(dim=-1), [prefix]
            scores[indices, column] = log_probs[covering[0]][:, range(len(token_ids)), token_ids].sum(dim=1)
    return scores.softmax(dim=1).cpu().numpy()
