import pytest

from cotrain.runtime.redaction import redact_secrets


@pytest.mark.parametrize(
    "value",
    [
        "+lm.extra_body.api_key=hunter2",
        "+lm.extra_body={user:me,headers:{x-api-key:'a,hunter2'}}",
        "lm.base_url=https://me:hunter2@example.com/v1",
        "lm.base_url=https://example.com/v1?version=1&api-key=hunter2",
        {"lm": {"extra_body": {"accessToken": "hunter2"}}},
        {"credentials": {"id": ["hunter2"]}},
        {"header": "Bearer hunter2hunter2"},
        {"note": "sk-hunter2hunter2hunter2"},
    ],
)
def test_secret_is_redacted_and_collected(value):
    secrets = set()
    assert "hunter2" not in str(redact_secrets(value, secrets)) and "hunter2" in str(secrets)


def test_other_settings_are_unchanged():
    settings = {"max_tokens": 5, "api_key_env": "KEY", "stop_token_ids": [1], "token_loss": 1, "key": None}
    settings["descriptions"] = {"password": "a forgotten password"}
    overrides = ["lm.max_tokens=5", "+dataset.descriptions.password=reset"]
    assert redact_secrets(settings) == settings and redact_secrets(overrides) == overrides
