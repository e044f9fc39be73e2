"""The paper's recorded GPT-3 outputs as a run's `lm`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from cotrain.component import Component
from cotrain.data.recorded import load_recorded
from cotrain.data.task import Dataset
from cotrain.lm.base import BaseLanguageModel
from cotrain.lm.sources import RecordedSource
from cotrain.types import Example, UserError


@dataclass
class RecordedGPT3(Component, BaseLanguageModel):
    """The outputs of four one-shot prompts for rte, cb and trec. They replace the dataset's rows."""

    provides_dataset = True
    _directories: ClassVar[tuple[Path | None, Path]]  # set by `bind_context`

    def bind_context(self, data_dir: Path | None, cache_dir: Path, shots: int) -> Self:
        if shots > 1:
            raise UserError(
                f"prompts.shots is {shots}, but the recorded GPT-3 outputs come from one-shot prompts. "
                "Use another lm."
            )
        return self.copy_with(_directories=(data_dir, cache_dir))

    def load_dataset(self, name: str, needs_train: bool) -> Dataset:
        self._outputs = load_recorded(name, *self._directories, needs_train=needs_train)
        return self._outputs.dataset

    def read_source(
        self, train: Sequence[Example], test: Sequence[Example], *_: Any, **__: Any
    ) -> RecordedSource:
        phi = np.concatenate([self._outputs.train_phi, self._outputs.test_phi])
        return RecordedSource.from_examples([*train, *test], phi, self._outputs.content_free)
