import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchrunner.runtime.slurm import sbatch
from benchrunner.settings.slurm import SlurmSettings
from tests.support import ROOT

ASKED = SlurmSettings(time="10", max_requeues=2)


def run_script(folder, command, srun_code=0, env=None):
    """Runs the script in bash, with an srun that only starts its command. Returns (exit code, whether it requeued)."""
    tools = {
        "srun": f'shift; "$@"; exit {srun_code}',
        "squeue": 'echo "${STATE:-RUNNING}"',
        "scontrol": "touch requeued",
    }
    for name, body in tools.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    env = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"} | (env or {})
    code = subprocess.run(["bash", "-c", sbatch.script(ASKED, 1, [], command, folder)], env=env, timeout=20).returncode
    return code, (folder / "requeued").exists()


@settings(max_examples=20)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), max_size=4))
@example(["a b", "it's", '"q"', "$HOME", "$(touch x)", "`id`", "a\nb", "{x}", "\\", "", "#SBATCH --nodes=9"])
def test_arguments_arrive_intact(tmp_path_factory, args):
    folder = tmp_path_factory.mktemp("a $b 'c'")
    run_script(folder, [sys.executable, "-c", "import json, sys; json.dump(sys.argv[1:], open('argv', 'w'))", *args])
    assert json.loads((folder / "argv").read_text()) == args


@pytest.mark.parametrize(
    ("noted", "srun_code", "env", "expected"),
    [
        (0, 0, {}, (0, False)),
        (1, 0, {}, (1, False)),
        (3, 137, {}, (3, False)),
        (None, 0, {}, (3, False)),
        (None, 1, {}, (3, False)),
        (75, 137, {}, (75, True)),
        (75, 75, {"SLURM_RESTART_COUNT": "2"}, (75, False)),
        (75, 75, {"STATE": "COMPLETING"}, (75, False)),
    ],
)
def test_the_job_exits_by_the_verdict_and_requeues_within_bounds(tmp_path, noted, srun_code, env, expected):
    (tmp_path / "slurm-7.exit").write_text("0\n")
    command = ["true"] if noted is None else ["sh", "-c", f'echo {noted} > "$BENCHRUNNER_EXIT_FILE"']
    assert run_script(tmp_path, command, srun_code, env) == expected


@pytest.mark.parametrize(
    ("time", "seconds"), [("90", 5400), ("2:30", 150), ("4:00:00", 14400), ("1-12", 129600), ("1-0:30", 88200)]
)
def test_slurms_time_forms(time, seconds):
    assert sbatch.seconds(time) == seconds


def test_a_mistake_is_caught_before_it_queues(cli):
    assert cli("slurm", "--", "passkey", "--lenghts", "4k").refused("--lengths")
    assert cli("slurm", "--gpus-per-node", 4, "--", "passkey", "--tp", 8).refused("multiple of 8", "--nodes")
    assert cli("slurm", "--time", "soon", "--", "passkey").refused("--time")
    assert cli("slurm", "--account", "a\nrm x", "--", "passkey").refused("#SBATCH")


def test_writing_a_script_runs_nothing(cli):
    assert cli("slurm", "--script", "job.sbatch", "--", "prepare", "passkey", "--out", "p.jsonl").code == 0
    assert [path.name for path in Path().iterdir()] == ["job.sbatch"]


def test_a_container_job_mounts_what_it_reads_and_is_warned_of_what_it_lacks(cli, tiny_model, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    job = ("--", "passkey", "--model", tiny_model, "--data", data, "--baseline", "/no/such/run")
    result = cli("slurm", "--nodes", 2, "--gpus-per-node", 2, "--container-image", "my.sqsh", *job)
    assert (
        all(f"{path}:{path}" in result.out for path in (Path.cwd(), tiny_model, data)) and "/no/such:" not in result.out
    )
    assert f"--container-image={Path.cwd()}/my.sqsh" in result.out and "--mem=96G" in result.out
    assert "--baseline /no/such/run does not exist" in result.err and "TP 4 crosses nodes" in result.err
    explicit = cli(
        "slurm", "--gpus-per-node", 2, "--sbatch-arg=--mem=0", "--container-image", "nvcr.io#a/b:1", "--", "passkey"
    )
    assert (
        explicit.out.count("--mem") == 1
        and "--container-image=nvcr.io#a/b:1" in explicit.out
        and "warning" not in explicit.err
    )


def test_a_container_keeps_its_results_and_its_own_system_folders(cli, tiny_model, tmp_path_factory, monkeypatch):
    def mounts(*job, given="/real:/engine"):
        result = cli("slurm", "--container-image", "a#b", "--container-mounts", given, "--", *job)
        assert result.code == 0, result.err
        return re.search(r"--container-mounts=(\S+)", result.out)[1].split(","), result.err

    results, plans, cache = (tmp_path_factory.mktemp(name) for name in ("results", "plans", "cache"))
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    assert {f"{results}:{results}", f"{cache}:{cache}"} <= set(mounts("passkey", "--out", results / "new/run")[0])
    assert "would vanish" in mounts("passkey", "--out", "/no/such/run")[1]
    assert "/opt:/opt" not in mounts("passkey", "--model", "/opt/no-such-model")[0]
    assert "warning" not in mounts("passkey", "--model", "/engine/llama")[1]
    (plans / "plan.toml").write_text(f'model = "{tiny_model}"\n[[run]]\nname = "a"\ntasks = "passkey"\n')
    assert f"{plans}:{plans}" in mounts("signoff", plans / "plan.toml")[0]
    dropin = ("eval-long-context", "--task", "passkey", "--engine_dir", tiny_model, "--output_dir", results)
    assert f"{results}:{results}" in mounts(*dropin)[0]


def test_an_impossible_tp_on_vllm_is_refused_before_the_queue(cli, tiny_model):
    job = ("--", "passkey", "--engine", "vllm", "--model", tiny_model)
    assert cli("slurm", "--gpus-per-node", 2, *job).refused("9 attention heads")


def test_the_example_is_what_the_command_writes(cli, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(Path.cwd() / "huggingface"))
    flags = "--nodes 2 --gpus-per-node 8 --partition batch --container-image benchrunner.sqsh"
    job = "passkey --model meta-llama/Llama-3.1-70B-Instruct --tp 8 --lengths 32k,64k,128k"
    written = cli("slurm", *flags.split(), "--", *job.split()).out.replace(str(Path.cwd()), "/shared/evals")
    assert written == (ROOT / "scripts/passkey.sbatch").read_text()


def test_a_requeued_job_resumes_despite_fresh_and_another_job_does_not(scripted, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    scripted("--fresh", anonymous=True)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert scripted("--fresh", "--json", anonymous=True).json["examples"]["resumed"] == 40
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert scripted("--json", anonymous=True).json["examples"]["resumed"] == 0
