"""Converting a Python caller's texts to tuples of strings."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cotrain.data.formats.grid import Columns
from cotrain.data.rows import as_text
from cotrain.types import UserError


def convert_to_rows(texts: Iterable[Any], fields: Columns) -> list[tuple[str, ...]]:
    """A text is a string or, for several fields, a tuple or a mapping. A missing one becomes empty."""
    import pandas as pd

    if isinstance(texts, pd.DataFrame):
        texts = texts.to_dict("records")
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise UserError(f"Expected a list of texts, found one {type(texts).__name__}. Pass a list.")

    def is_missing(value: Any) -> bool:
        return not isinstance(value, str) and pd.isna(value) is True

    rows = []
    for index, text in enumerate(texts):
        if isinstance(text, Mapping):
            values_by_name = {str(key): value for key, value in text.items()}
            if missing_fields := [field for field in fields if str(field) not in values_by_name]:
                raise UserError(
                    f"Text {index} has no field {missing_fields[0]!r}. This classifier reads {fields}."
                )
            values = [values_by_name[str(field)] for field in fields]
        elif isinstance(text, tuple | list | np.ndarray):
            values = list(text)
        else:
            values = [None] * len(fields) if is_missing(text) else [text]
        if len(values) != len(fields):
            raise UserError(
                f"Text {index} has {len(values)} field(s), but this classifier reads {len(fields)}: "
                f"{fields}. Pass a value for each."
            )
        rows.append(tuple("" if is_missing(value) else as_text(value) for value in values))
    return rows
