"""The settings of the n-gram view. This module does not import scikit-learn."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from cotrain.component import Component


@dataclass
class NgramSettings(Component):
    """A linear classifier on the TF-IDF weights of word and character n-grams.

    It reads whole texts in any script, including emoji and punctuation, and predicts without torch.

    Args:
        max_word_ngram: The longest word n-gram. Each emoji and punctuation mark counts as a word.
        max_character_ngram: The longest character n-gram. These do not span white space.
        max_features: The number of n-grams that are kept: the most frequent, and half of each kind.
        max_characters: The characters read of each row.
        penalty: The strength of the L2 penalty: 1 / C of scikit-learn's LinearSVC.
        balance: The exponent of inverse class frequency in the loss: 0 weights rows equally, 1 classes.
    """

    max_word_ngram: PositiveInt = 2
    max_character_ngram: PositiveInt = 4
    max_features: Annotated[int, Field(ge=2)] = 200_000
    max_characters: PositiveInt = 100_000
    penalty: PositiveFloat = 4.0
    balance: NonNegativeFloat = 0.5
