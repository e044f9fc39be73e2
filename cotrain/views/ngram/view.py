"""The view that trains an n-gram classifier. It imports scikit-learn lazily, which takes about 1 s."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from cotrain.types import Example, Lesson, normalised
from cotrain.views.base import BaseView
from cotrain.views.ngram.settings import NgramSettings
from cotrain.views.training import compute_row_weights

if TYPE_CHECKING:
    from cotrain.views.ngram.classifier import NgramClassifier
    from cotrain.views.ngram.features import TfidfFeatures


class NgramView(NgramSettings, BaseView):
    __doc__ = NgramSettings.__doc__

    classes: tuple[str, ...]

    def bind_context(self, classes: Sequence[str]) -> Self:
        return self.copy_with(classes=tuple(classes), identity={"model": "ngram"})

    def initial(self, pool: Sequence[Example]) -> "NgramClassifier":
        """Return a classifier with uniform probabilities, and with features that are fitted on `pool`."""
        from scipy import sparse

        from cotrain.views.ngram.classifier import NgramClassifier

        features, class_count = self._fit_features(pool), len(self.classes)
        weight = sparse.csr_array((features.feature_count, class_count), dtype=np.float32)
        return NgramClassifier(features, weight, np.zeros(class_count, np.float32), self.classes)

    def fit(self, pool: Sequence[Example], lesson: Lesson, seed: int, scratch: Path) -> "NgramClassifier":
        from cotrain.views.ngram.classifier import NgramClassifier
        from cotrain.views.ngram.solver import fit_linear_model, stack_training_rows

        examples, probs = [pool[index] for index in lesson.train], normalised(lesson.probs[lesson.train])
        labels, class_count = probs.argmax(axis=1), len(self.classes)
        row_weights = compute_row_weights(labels, np.arange(len(labels)), self.balance)
        features = self._fit_features(examples)
        matrix = stack_training_rows(features.iter_feature_blocks(examples), len(examples), class_count)
        weight, bias = fit_linear_model(matrix, probs, row_weights, self.penalty, seed)
        return NgramClassifier(features, weight, bias, self.classes)

    def load(self, directory: Path) -> "NgramClassifier":
        from cotrain.views.ngram.classifier import NgramClassifier

        return NgramClassifier.load(directory)

    def _fit_features(self, examples: Sequence[Example]) -> "TfidfFeatures":
        from cotrain.views.ngram.features import NgramCounter, fit_features

        counter = NgramCounter(self.max_word_ngram, self.max_character_ngram, self.max_characters)
        return fit_features(counter, examples, self.max_features)
