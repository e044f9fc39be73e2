"""Tab completion, through the function that bash itself would call."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import COMMAND

COMPLETION_SCRIPT = """
eval "$(register-python-argcomplete cotrain)"
COMP_LINE="$1" COMP_POINT=${#1} COMP_TYPE=9 COMP_WORDBREAKS=" =@"
_python_argcomplete cotrain 2>/dev/null
echo "${COMPREPLY[@]}"
"""


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("rep", {"report", "reproduce"}),
        ("run dataset=b", {"banking77", "boolq"}),
        ("run lm=openai lm.max_", {"lm.max_requests=", "lm.max_failure_rate=", "lm.max_characters="}),
        ("run dataset.path=ti", {"tickets.csv"}),
        ("predict run --m", {"--min-confidence"}),
    ],
)
def test_completion_lists_expected_candidates(workdir, monkeypatch, command_line, expected):
    (workdir / "tickets.csv").touch()
    monkeypatch.setenv("PATH", str(Path(COMMAND).parent), prepend=":")
    process = subprocess.run(
        ["bash", "-c", COMPLETION_SCRIPT, "bash", f"cotrain {command_line}"], capture_output=True, text=True
    )
    assert set(process.stdout.split()) == expected
