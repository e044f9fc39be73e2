"""From scikit-learn's `X` and `y` to rows of text and class indices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils.validation import column_or_1d

from cotrain.data.formats.grid import DEFAULT_COLUMN
from cotrain.data.rows import as_text, check_labels, format_names
from cotrain.serving.texts import convert_to_rows
from cotrain.types import UserError


class InputError(UserError, ValueError):
    """Invalid `X` or `y`, for which scikit-learn expects a ValueError."""


@dataclass(frozen=True)
class Targets:
    names: tuple[str, ...]  # in the order of `labels`, which is also their order in the prompts
    descriptions: dict[str, str]
    classes: np.ndarray  # sorted, with the type of the caller's values
    column_order: np.ndarray  # for each of `classes`, its index in `names`
    user_labels: np.ndarray | None  # indices into `names`, and -1 for a row without a label


def select_text_columns(X: Any, text_columns: Sequence[str] | str | None) -> list[str]:
    """Return the names of the text fields, which a data frame's or a mapping's rows have themselves."""
    if text_columns is not None:
        return [text_columns] if isinstance(text_columns, str) else list(map(str, text_columns))
    if isinstance(X, pd.DataFrame):
        names = [str(name) for name, column in X.items() if any(isinstance(cell, str) for cell in column)]
        if not names:
            raise InputError("No column of X holds strings. Name the text columns with text_columns.")
        return names
    first_row = None if sparse.issparse(X) else next(iter(X), None)
    if isinstance(first_row, Mapping):
        return [str(name) for name, cell in first_row.items() if isinstance(cell, str)]
    if isinstance(first_row, tuple | list | np.ndarray) and len(first_row) > 1:
        return [f"{DEFAULT_COLUMN}{number}" for number in range(1, len(first_row) + 1)]
    return [DEFAULT_COLUMN]


def to_rows(X: Any, fields: list[str]) -> list[tuple[str, ...]]:
    if sparse.issparse(X) or (isinstance(X, np.ndarray) and X.size and X.dtype.kind in "biufc"):
        raise InputError("X holds numbers or is sparse. Pass the texts themselves, without a vectorizer.")
    if isinstance(X, pd.DataFrame) and X.shape[1] == len(fields) == 1:
        X = X.iloc[:, 0]
    try:
        return convert_to_rows(X, fields)
    except UserError as error:
        raise InputError(*error.args) from None


def encode_targets(labels: Any, y: Any, row_count: int) -> Targets:
    """Resolve the classes from `labels` or else from `y`, and convert `y` to class indices."""
    given = {} if y is None else _read_given_labels(y, row_count)
    if labels is None and not given:
        raise InputError("The classes are unknown. Pass labels, or a y that has every class.")
    values = (
        sorted(set(given.values())) if labels is None else [labels] if isinstance(labels, str) else [*labels]
    )
    names = check_labels(list(map(as_text, values)))
    descriptions = dict(zip(names, labels.values(), strict=True)) if isinstance(labels, Mapping) else {}
    classes, column_order = np.unique(values, return_index=True)
    if classes.dtype.kind == "U":
        classes = classes.astype(object)
    indices = {as_text(value): index for index, value in enumerate(values)}
    unknown = {value for value in given.values() if as_text(value) not in indices}
    if unknown and set(given.values()) <= set(range(len(names))) and classes.dtype == object:
        # cross_val_predict replaces the classes with their sorted indices.
        if (column_order != np.arange(len(names))).any():
            raise InputError(
                "y holds class indices, which are ambiguous because labels is not sorted. Sort labels, or "
                "pass class names in y."
            )
        classes, indices = np.arange(len(names)), {str(index): index for index in range(len(names))}
    elif unknown:
        row = next(row for row, value in given.items() if value in unknown)
        raise InputError(
            f"y has the class {given[row]!r} in row {row}, but the classes are {format_names(names)}. "
            "Use None for a row without a label."
        )
    user_labels = np.full(row_count, -1)
    user_labels[list(given)] = [indices[as_text(value)] for value in given.values()]
    return Targets(tuple(names), descriptions, classes, column_order, None if y is None else user_labels)


def _read_given_labels(y: Any, row_count: int) -> dict[int, Any]:
    """Return the labels in `y` that are not None, NaN or empty, by row index."""
    values = column_or_1d(np.asarray(y, dtype=object), warn=True)
    if len(values) != row_count:
        raise InputError(f"X has {row_count:,} rows, but y has {len(values):,}.")
    # pandas converts integers to floats in a column with missing values.
    return {
        row: int(value) if isinstance(value, float) and value.is_integer() else value
        for row, value in enumerate(values)
        if not pd.isna(value) and value != ""
    }
