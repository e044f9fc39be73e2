"""`launcher=slurm` with stub Slurm commands: the sbatch options and the error messages."""

from pathlib import Path

import pytest
from submitit.core.core import Job

COPY_SBATCH_SCRIPT = 'while IFS= read -r line; do echo "$line"; done < "$1" > script'


@pytest.fixture
def stub_slurm(workdir, monkeypatch):
    """Empty the PATH, and return a function that installs shell scripts on it."""
    (bin_directory := workdir / "bin").mkdir()
    monkeypatch.setenv("PATH", str(bin_directory))

    def install_scripts(**scripts):
        for name, script in scripts.items():
            (bin_directory / name).write_text(f"#!/bin/sh\n{script}\n")
            (bin_directory / name).chmod(0o755)

    return install_scripts


def test_sbatch_script_enables_requeue_and_rejection_names_settings(cotrain, stub_slurm):
    sbatch_error = "sbatch: error: Invalid generic resource (gres) specification"
    stub_slurm(srun="", sbatch=f"{COPY_SBATCH_SCRIPT}; echo '{sbatch_error}' >&2; exit 1")
    status, text = cotrain("run", "-m", "launcher=slurm", "seed=0,1,2")
    assert status == 1 and sbatch_error in text and "hydra.launcher.gpus_per_node=null" in text
    script_tokens = Path("script").read_text().split()
    assert {"--requeue", "--signal=USR2@120", "--array=0-2%3", "--gpus-per-node=1"} <= set(script_tokens)
    assert script_tokens.index("SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK") < script_tokens.index("srun")
    cotrain("run", "-m", "launcher=slurm", "hydra.launcher.gpus_per_node=null")
    assert "--gpus" not in Path("script").read_text()


def test_submitted_files_contain_no_secret(cotrain, stub_slurm):
    stub_slurm(srun="", sbatch="echo 'sbatch: error: refused' >&2; exit 1")
    setup = "hydra.launcher.setup=['export API_KEY=$(cat key)']"
    text = cotrain("run", "-m", "launcher=slurm", "seed=0,1", "+lm.api_key=correct-horse", setup).text
    contents = {path: path.read_bytes() for path in Path("outputs").rglob("*") if path.is_file()}
    assert {".pkl", ".sh", ".yaml"} <= {path.suffix for path in contents}, text
    assert not [path for path, content in contents.items() if b"correct-horse" in content]


def test_terminated_job_error_reports_state_and_log_directory(cotrain, stub_slurm, monkeypatch):
    monkeypatch.setattr(Job, "_results_timeout_s", 0)
    stub_slurm(
        srun="", sbatch="echo Submitted batch job 7", sacct="echo 'JobID|State'; echo '7_0|OUT_OF_MEMORY'"
    )
    status, text = cotrain("run", "-m", "launcher=slurm", "seed=0,1")
    assert status == 1 and "without a result (state: OUT_OF_MEMORY)" in text and "outputs/.sweeps/" in text


def test_launcher_requires_slurm_commands_and_multirun(cotrain, stub_slurm):
    status, text = cotrain("run", "-m", "launcher=slurm")
    assert status == 1 and "not on the PATH" in text
    status, text = cotrain("run", "launcher=slurm")
    assert status == 1 and "Add -m" in text and not list(Path().rglob("run.json"))
    assert "gpus_per_node: 1" in cotrain("run", "launcher=slurm", "--cfg", "hydra").text
