"""Overrides that have no effect, because no job of the command uses the settings that they change."""

from collections.abc import Mapping, Sequence
from typing import Any

from cotrain.cli.overrides import get_key
from cotrain.runtime.progress import log
from cotrain.types import UserError
from cotrain.views.encoder.settings import EncoderSettings

_PROMPT_KEYS = "prompts.templates", "prompts.answers", "prompts.count", "prompts.related_share"
_COVERAGE_KEYS = "schedule.coverages", "schedule.initial", "schedule.final", "schedule.step"
_UNPROMPTED_TARGETS = "Precomputed", "RecordedGPT3"


def check_unused_overrides(overrides: Sequence[str], jobs: Sequence[Mapping[str, Any]]) -> None:
    """Raise if an override selects or extends a model that the mode does not train. Log other unused keys.

    A changed value is not an error, so that one list of overrides is valid in both modes.
    """
    reasons_by_job = [_find_unused_settings(job) for job in jobs]
    keys_by_reason: dict[str, list[str]] = {}
    for override in overrides:
        key = get_key(override).rpartition("@")[2]
        key = "schedule.coverages" if key == "schedule" else key  # schedule.rounds is always used
        reasons = [
            next((reason for prefix, reason in reasons.items() if f"{key}.".startswith(f"{prefix}.")), "")
            for reasons in reasons_by_job
        ]
        if not all(reasons):
            continue
        is_choice = key in ("adapter", "label_model") or key.endswith("._target_") or "@" in get_key(override)
        if reasons[0].startswith("mode=") and (is_choice or override.startswith("+")):
            raise UserError(f"{get_key(override)} has no effect: {reasons[0]}. Remove it, or change mode.")
        keys_by_reason.setdefault(reasons[0], []).append(get_key(override))
    for reason, keys in keys_by_reason.items():
        log.warning("Not used, because %s: %s.", reason, ", ".join(dict.fromkeys(keys)))


def _find_unused_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Map each key prefix that the job does not read to the reason. `settings` are not yet validated."""

    def get_value(block: str, name: str) -> Any:
        return settings[block].get(name) if isinstance(settings.get(block), dict) else None

    reasons: dict[str, str] = {}
    if settings.get("mode") == "partial":
        reasons |= dict.fromkeys(["adapter", "selection.adapter"], "mode=partial trains no adapter")
    if settings.get("mode") == "full":
        reasons |= dict.fromkeys(["label_model", "selection.label_model"], "mode=full has no label model")
        reasons["prompts.count"] = "mode=full uses one prompt"
        reasons["sampler"] = "mode=full scores the whole pool"
    if get_value("schedule", "rounds") == 0:
        keys = "encoder", "selection", "sampler", "students", *_COVERAGE_KEYS
        reasons |= dict.fromkeys(keys, "schedule.rounds=0 trains no model")
    if get_value("encoder", "model") != EncoderSettings.model:
        reasons["students"] = "encoder.model names the model to deliver"
    if get_value("schedule", "step") is not None:
        reasons["schedule.final"] = "schedule.step is set"
    if str(get_value("lm", "_target_")).endswith(_UNPROMPTED_TARGETS):
        reasons |= dict.fromkeys(
            [*_PROMPT_KEYS, "dataset.question", "sampler"], "lm has precomputed probabilities"
        )
    return reasons
