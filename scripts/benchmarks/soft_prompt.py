"""One epoch of prompt tuning on Flan-T5, against peft with Seq2SeqTrainer.

Both sides run the same steps on the same batches with the same loss, so they must learn the same prompt.
"""

import itertools
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.agreement import compare_training
from benchmarks.comparison import ATTENTION_IMPLEMENTATIONS, BenchmarkCase, list_powers_of_two, run_cases
from benchmarks.flops import count_matmul_flops
from benchmarks.jobs import create_lesson, create_temporary_directory, get_peer_arguments, plan_job
from benchmarks.peer_process import Peer, start_peer
from benchmarks.timing import Measurement, OutputReader, time_job
from cotrain.lm.sources import build_questions
from cotrain.views.training_loop import iter_shuffled_batches
from cotrain.views.tuned import TrainableAdapter

_SIZES = {"trec": (32, 256), "boolq": (16, 128)}
_BATCH_SIZE, _TRIAL_STEPS, _SEED = 8, 2, 0
# The learning rate does not affect the time. At the default rate, rounding makes two runs diverge.
_LEARNING_RATE = 0.05
_OVERRIDES = (
    "mode=full",
    "adapter=soft_prompt",
    "lm=flan_t5_small",
    "lm.any_case=false",
    "schedule.rounds=0",
    "adapter.unlikelihood_loss=0",
    f"adapter.train.optimizer.lr={_LEARNING_RATE}",
    f"adapter.train.batch_size={_BATCH_SIZE}",
    "adapter.train.epochs=1",
    "adapter.train.min_steps=0",
    "adapter.train.max_steps=null",
    "adapter.train.balance=0",
)


def measure_prompt_tuning(work_directory: Path, scale: float) -> dict[str, Any]:
    with start_peer("prompt_tuning") as trainer:
        return run_cases(partial(prepare_training, work_directory, trainer), _SIZES, scale)


def prepare_training(
    work_directory: Path, trainer: Peer, dataset: str, row_count: int, *overrides: str
) -> BenchmarkCase:
    row_count -= row_count % _BATCH_SIZE  # the two sides batch a remainder differently
    create_plan = partial(
        plan_job, work_directory, f"dataset={dataset}", f"dataset.limit={row_count}", *_OVERRIDES, *overrides
    )
    plan = create_plan()
    task, view = plan.experiment.task, plan.experiment.training.prompt.view
    pool, gold = task.pool.examples, task.pool.gold
    lesson = create_lesson(gold, len(task.classes))
    batch_size = view.train.batch_size
    batches = list(
        itertools.islice(iter_shuffled_batches(lesson.train, batch_size, _SEED), row_count // batch_size)
    )

    @cache
    @torch.no_grad()
    def get_initial_state() -> tuple[float, torch.Tensor]:
        """Return the first batch's loss and the initial soft prompt."""
        with view.attach_adapter(None, _SEED) as adapter:
            trainable, first_batch = TrainableAdapter(view, adapter, view.encode(pool)), batches[0]
            losses = [
                loss
                for _, loss in trainable.compute_losses(
                    first_batch, torch.from_numpy(gold[first_batch]).long()
                )
            ]
            return torch.cat(losses).mean().item(), adapter.get_soft_prompt().cpu()

    def run_ours(read_output: bool = True) -> Measurement:
        view = create_plan().experiment.training.prompt.view
        checkpoint_directory = create_temporary_directory(work_directory)

        def train_prompt() -> OutputReader | None:
            (learned,) = view.fit(pool, lesson, _SEED, checkpoint_directory).weights.values()
            if not read_output:
                return None
            return lambda: (get_initial_state()[0], (learned - get_initial_state()[1]).numpy())

        return time_job(train_prompt)

    prompts = view.lm.scorer.encode(build_questions([view.prompt], pool))[0]
    labelled = [[(prompts[row], int(gold[row])) for row in batch] for batch in batches]
    run_peer = partial(
        trainer,
        "train_prompt",
        answers=view.prompt.answers,
        prompt_length=view.peft["num_virtual_tokens"],
        token_loss=view.token_loss,
        learning_rate=_LEARNING_RATE,
        clip=view.train.clip,
        **get_peer_arguments(view.lm.scorer.checkpoint.directory, plan.hardware),
    )
    run_float32 = partial(
        run_peer, batches=labelled, dtype="float32", attention="sdpa", batch_size=_BATCH_SIZE
    )
    return BenchmarkCase(
        run_ours=run_ours,
        run_peer=partial(run_peer, batches=labelled),
        run_trial=partial(run_peer, batches=labelled[:_TRIAL_STEPS]),
        choices={"attention": ATTENTION_IMPLEMENTATIONS, "batch_size": list_powers_of_two(1, _BATCH_SIZE)},
        compare_outputs=partial(compare_training, train_in_float32=lambda: run_float32().output),
        count_flops=partial(count_matmul_flops, partial(run_ours, read_output=False)),
        hardware=plan.hardware,
    )
