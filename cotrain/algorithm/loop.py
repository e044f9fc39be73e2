"""Algorithm 1 of Lang et al. (2022)."""

from collections.abc import Sequence

from cotrain.algorithm.steps import Step, StepRunner, ViewConfig


def run_cotraining(
    prompt: ViewConfig, encoder: ViewConfig, schedule: Sequence[float], steps: StepRunner
) -> tuple[Step, Step]:
    """Train each view alternately on the other's pseudo-labels, and return the last h0 and h1.

    The pseudo-labels are multiplied by the probabilities of the trained view's previous model, raised to
    its `vote`, which limits the label noise from a weaker view. In the paper `vote` is 0.
    """
    h0, h1 = steps.initial(prompt), steps.initial(encoder)
    for round_number, coverage in enumerate(schedule, start=1):
        labels = h0.pool.fill_missing_features(h1.pool).multiply_probabilities(h1.pool, encoder.vote)
        h1 = steps.fit(encoder, round_number, prompt.pseudo_labeler, labels, coverage)
        labels = h1.pool.multiply_probabilities(h0.pool, prompt.vote)
        h0 = steps.fit(prompt, round_number, encoder.pseudo_labeler, labels, coverage)
    return h0, h1
