"""The peers' environment, .venv/peers, which is created on first use."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from filelock import FileLock

SCRIPTS_DIRECTORY = Path(__file__).resolve().parents[1]
ENVIRONMENT_DIRECTORY = SCRIPTS_DIRECTORY.parent / ".venv" / "peers"
REQUIREMENTS = SCRIPTS_DIRECTORY / "benchmarks" / "peers" / "requirements.txt"


def install_peers() -> Path:
    """Return the environment's interpreter. It inherits this one's packages, so torch is installed once."""
    paths = sysconfig.get_paths(
        "venv", vars={"base": ENVIRONMENT_DIRECTORY, "platbase": ENVIRONMENT_DIRECTORY}
    )
    python = Path(paths["scripts"], "python.exe" if os.name == "nt" else "python")
    shared = "".join(f"{path}\n" for path in sorted(set(map(sysconfig.get_path, ("purelib", "platlib")))))
    marker_path, expected = ENVIRONMENT_DIRECTORY / "installed.txt", shared + REQUIREMENTS.read_text()
    ENVIRONMENT_DIRECTORY.parent.mkdir(exist_ok=True)
    with FileLock(ENVIRONMENT_DIRECTORY.with_suffix(".lock")):
        if not marker_path.is_file() or marker_path.read_text() != expected:
            print(f"Installing the peers into {ENVIRONMENT_DIRECTORY}.", file=sys.stderr)
            venv.create(ENVIRONMENT_DIRECTORY, clear=True, with_pip=True, symlinks=os.name != "nt")
            Path(paths["purelib"], "shared.pth").write_text(shared)
            # A peer's older library may shadow one that cotrain needs, but cotrain never runs here.
            install = "install", "--quiet", "--disable-pip-version-check", "--no-warn-conflicts"
            if subprocess.call([python, "-m", "pip", *install, "-r", REQUIREMENTS], stdout=sys.stderr):
                sys.exit(f"Cannot install the peers in {REQUIREMENTS}.")
            marker_path.write_text(expected)
    return python
