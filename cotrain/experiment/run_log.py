"""The run.log handler, which redacts secrets and row text."""

import logging
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from cotrain.data.task import Task
from cotrain.runtime.progress import log
from cotrain.runtime.redaction import redact_message, redact_secrets
from cotrain.types import Example

_ROW_PLACEHOLDER = b"<row text>"
_MIN_FRAGMENT_BYTES = 20  # shorter substrings of a long row also occur in unrelated messages
_MIN_ROW_BYTES = 4
_ESCAPE_SEQUENCE = re.compile(r"""(?:\\u[0-9a-fA-F]{4}|\\U000[0-9a-f]{5}|\\x[0-9a-f]{2}|\\[nrt'"\\])+""")


class RowTextRedactor:
    """Replaces rows' text in a message, also where it is truncated, or escaped by repr or JSON."""

    def __init__(self, *splits: Sequence[Example]) -> None:
        self.splits = splits

    def redact(self, message: str) -> str:
        encoded = _ESCAPE_SEQUENCE.sub(_decode_escapes, message).encode(errors="replace")
        corpus, short_lines = self._index
        mask = bytearray(len(encoded))
        for start in range(len(encoded) - _MIN_FRAGMENT_BYTES + 1):
            if encoded[start : start + _MIN_FRAGMENT_BYTES] in corpus:
                mask[start : start + _MIN_FRAGMENT_BYTES] = b"\1" * _MIN_FRAGMENT_BYTES
        for line in filter(encoded.__contains__, short_lines):
            for match in re.finditer(rb"(?<!\w)%s(?!\w)" % re.escape(line), encoded):
                mask[match.start() : match.end()] = b"\1" * len(line)
        if not any(mask):
            return message
        for match in reversed(list(re.finditer(b"\1+", mask))):
            encoded = encoded[: match.start()] + _ROW_PLACEHOLDER + encoded[match.end() :]
        return encoded.decode(errors="ignore")

    @cached_property
    def _index(self) -> tuple[bytes, set[bytes]]:
        """All lines of all rows joined, and the set of lines shorter than _MIN_FRAGMENT_BYTES."""
        texts = (text for split in self.splits for example in split for text in example.texts)
        lines = {line.strip().encode(errors="replace") for text in texts for line in text.splitlines()}
        return b"\0".join(lines), {
            line for line in lines if _MIN_ROW_BYTES <= len(line) < _MIN_FRAGMENT_BYTES
        }


class _RedactingFormatter(logging.Formatter):
    def __init__(self, task: Task, settings: Any) -> None:
        super().__init__()
        self.settings = settings
        # Rows outside the pool can number millions, and only an exception can contain their text.
        prompted_rows = task.pool.examples, task.test.examples, task.demonstrations.examples
        self.message_redactor = RowTextRedactor(*prompted_rows)
        self.exception_redactor = RowTextRedactor(*prompted_rows, task.delivered, task.delivered_test)

    def format(self, record: logging.LogRecord) -> str:
        text = self.message_redactor.redact(record.getMessage())
        if record.exc_info:
            chunks = traceback.format_exception(record.exc_info[1])
            # Stack frames show source code and no values.
            chunks = [
                chunk if chunk.startswith("  File ") else self.exception_redactor.redact(chunk)
                for chunk in chunks
            ]
            text += "\n" + "".join(chunks).rstrip()
        text = redact_message(text, self.settings)
        return f"{self.formatTime(record)} {record.levelname} {redact_secrets(text)}"


@contextmanager
def log_to_file(path: Path, task: Task, settings: Any) -> Iterator[None]:
    """Append the log and any exception to `path`, without the secrets in `settings` or `task`'s row text."""
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_RedactingFormatter(task, settings))
    handler.handleError = lambda record: None  # type: ignore[method-assign]  # the job reports a full disk
    log.addHandler(handler)
    try:
        yield
    except Exception:
        log.debug("The run failed:", exc_info=True)
        raise
    finally:
        log.removeHandler(handler)
        handler.close()


def _decode_escapes(match: re.Match[str]) -> str:
    decoded = match[0].encode().decode("unicode_escape")
    # JSON escapes a character above U+FFFF as a surrogate pair.
    return decoded.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
