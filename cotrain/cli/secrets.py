"""Passing secrets to worker processes through the environment, so that no launcher file contains them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cotrain.runtime.redaction import redact_secrets
from cotrain.types import UserError

_SECRETS_VARIABLE = "COTRAIN_JOB_SECRETS"
_INDEX_KEY = "_secret_index_"


@contextmanager
def export_secrets(settings: Any) -> Iterator[Any]:
    """Yield `settings` with an index for each secret. Child processes inherit the secrets in a variable."""
    secrets: list[Any] = []

    def replace_secrets(value: Any, redacted: Any) -> Any:
        if isinstance(value, dict):
            return {key: replace_secrets(item, redacted[key]) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(replace_secrets, value, redacted))
        if value is redacted or value == redacted:
            return value
        if value not in secrets:
            secrets.append(value)
        return {_INDEX_KEY: secrets.index(value)}

    public_settings = replace_secrets(settings, redact_secrets(settings))
    os.environ[_SECRETS_VARIABLE] = json.dumps(secrets)
    try:
        yield public_settings
    finally:
        del os.environ[_SECRETS_VARIABLE]


def import_secrets(value: Any) -> Any:
    """Restore the secrets that `export_secrets` replaced. Called in a child process."""
    if isinstance(value, list):
        return list(map(import_secrets, value))
    if not isinstance(value, dict):
        return value
    if _INDEX_KEY not in value:
        return {key: import_secrets(item) for key, item in value.items()}
    if _SECRETS_VARIABLE not in os.environ:
        raise UserError(
            f"The job's settings include a secret, and the launcher did not export {_SECRETS_VARIABLE}. "
            "Export the environment to the workers. On Slurm, set "
            "+hydra.launcher.additional_parameters.export=ALL."
        )
    return json.loads(os.environ[_SECRETS_VARIABLE])[value[_INDEX_KEY]]
