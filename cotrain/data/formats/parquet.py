"""The Parquet reader."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cotrain.data.formats.grid import Grid, Row, check_width
from cotrain.data.rows import as_text
from cotrain.types import UserError


def read_parquet(path: Path) -> Grid:
    with _open_parquet(path) as file:
        schema = file.schema_arrow
    check_width(len(schema.names), path)

    def iter_typed_rows() -> Iterator[Sequence[Any]]:
        with _open_parquet(path) as file:
            for batch in file.iter_batches(batch_size=1024, use_threads=False):
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    return Grid(
        schema.names,
        lambda: ([as_text(value) for value in row] for row in iter_typed_rows()),
        _parse_class_names(schema.names, schema.metadata or {}),
        iter_typed_rows,
        schema.types,
    )


def _parse_class_names(header: Row, metadata: dict[bytes, bytes]) -> dict[int, list[str]]:
    """The names of each `ClassLabel` column, which the `datasets` library stores in the schema metadata."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {
            index: [str(name) for name in features[column]["names"]]
            for index, column in enumerate(header)
            if isinstance(features.get(column), dict) and features[column].get("_type") == "ClassLabel"
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:  # with buffer_size, a row group is read one page at a time
            yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is corrupt, or is not a Parquet file. Save it again.") from error
