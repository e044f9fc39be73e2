"""Removing secrets from settings, overrides and log messages."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from cotrain.runtime.progress import log

REDACTED = "<redacted>"

# Matches the end of a name, so api_key and accessToken are secrets, and api_key_env and max_tokens are not.
_SECRET_NAME = (
    r"(?:(?:api|access|secret|private|auth|subscription|license|master|virtual)[_-]?keys?"
    r"|(?<![a-z])(?:key|auth|pwd|pass|sig|jwt)"
    r"|(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)(?<!stop_)token"
    r"|secrets?|passw(?:or)?d|passphrase|authori[sz]ation|credentials?|bearer|cookie|signature)"
)
_SECRET_KEY = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)
_SECRETS_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?<=://)(?P<secret>[^/\s@]+)@",  # a URL's user and password
        rf"[?&][\w-]*?{_SECRET_NAME}=(?P<secret>[^&\s'\"]+)",  # a URL's query parameter
        r"\bBearer\s+(?P<secret>(?=\S*\d)[\w.~+/=-]{8,})",
        r"(?<![\w/-])(?P<secret>(?:sk-|hf_|gsk_|AIza)(?=[\w-]*\d)[\w-]{16,})",  # providers' key prefixes
    )
]
_OVERRIDE = re.compile(r"([+~]{0,2}[\w.@/-]+)=(.*)", re.DOTALL)
_SECRET_IN_MAPPING = re.compile(
    rf"""{_SECRET_NAME}['"]?\s*:\s*(?P<secret>'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|\{{.*\}}(?=.*\}})|[^,}}]+)""",
    re.IGNORECASE,
)
_CLASS_MAPPINGS = "descriptions", "answers"  # their keys are class names, such as "password"


def redact_secrets(value: Any, removed_secrets: set[str] | None = None) -> Any:
    """Return a copy of nested settings, or of `key=value` overrides, with each secret replaced by REDACTED.

    A secret is the value of a secret-named key, a URL's credentials or a string in a provider's key format.
    The removed strings are added to `removed_secrets`.
    """

    def redact_value(secret: Any) -> Any:
        if isinstance(secret, Mapping):
            return {key: redact_value(item) for key, item in secret.items()}
        if isinstance(secret, list | tuple):
            return [redact_value(item) for item in secret]
        if secret is None or isinstance(secret, bool) or secret == "":
            return secret
        if removed_secrets is not None:
            removed_secrets.add(str(secret).strip("'\" "))
        return REDACTED

    def redact_match(match: re.Match[str]) -> str:
        prefix = match.string[match.start() : match.start("secret")]
        return f"{prefix}{redact_value(match['secret'])}{match.string[match.end('secret') : match.end()]}"

    def redact_item(key: str, item: Any) -> Any:
        if key in _CLASS_MAPPINGS:
            return item
        return redact_value(item) if _SECRET_KEY.search(key) else redact_secrets(item, removed_secrets)

    if isinstance(value, Mapping):
        return {key: redact_item(str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_secrets(item, removed_secrets) for item in value]
    if not isinstance(value, str):
        return value
    if override := _OVERRIDE.fullmatch(value):
        keys = override[1].split(".")
        if not set(keys).isdisjoint(_CLASS_MAPPINGS):
            return value
        if any(map(_SECRET_KEY.search, keys)):
            return f"{override[1]}={redact_value(override[2])}"
        if override[2].startswith(("{", "[{")):
            value = _SECRET_IN_MAPPING.sub(redact_match, value)
    for pattern in _SECRETS_IN_TEXT:
        value = pattern.sub(redact_match, value)
    return value


_MIN_SECRET_LENGTH = 4  # a shorter string would match parts of ordinary words and numbers


def redact_message(message: str, source: Any) -> str:
    """Redact from `message` each secret in `source`, which is nested settings or a list of overrides."""
    secrets: set[str] = set()
    redact_secrets(source, secrets)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            message = message.replace(secret, REDACTED)
    return message


@contextmanager
def redact_log(source: Any) -> Iterator[None]:
    """Apply `redact_message` to each record that cotrain logs inside the block."""

    def redact_record(record: logging.LogRecord) -> bool:
        record.msg, record.args = redact_message(record.getMessage(), source), None
        return True

    log.addFilter(redact_record)
    try:
        yield
    finally:
        log.removeFilter(redact_record)
