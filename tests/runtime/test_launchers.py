import sys
from pathlib import Path

import pytest

from benchrunner.engines.group import assign_gpus, place_among
from benchrunner.errors import UsageError
from benchrunner.runtime.mpi import launchers
from tests.support import mpirun, summary

IN_A_STEP = {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}


@pytest.mark.parametrize(
    ("env", "size", "pmix", "refused"),
    [
        ({}, 1, False, False),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, 1, False, False),
        ({"PMI_SIZE": "4", "PMI_RANK": "2", "MPI_LOCALNRANKS": "4", **IN_A_STEP}, 4, False, False),
        ({"OMPI_COMM_WORLD_SIZE": "4", "PMIX_RANK": "2", **IN_A_STEP}, 4, True, False),
        ({"SLURM_STEP_NUM_TASKS": "4", "PMI_SIZE": "4", "PMI_RANK": "1"}, 4, False, False),
        ({"SLURM_STEP_NUM_TASKS": "4", "PMIX_RANK": "1"}, 4, True, False),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "1"}, 4, False, True),
        ({"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "4", "RANK": "1"}, 4, False, True),
    ],
)
def test_launchers_are_told_apart(env, size, pmix, refused):
    launcher = launchers.detect(env)
    assert (launcher.size, launcher.pmix, bool(launcher.refusal)) == (size, pmix, refused)


def test_the_users_library_wins_and_a_missing_one_is_named(monkeypatch):
    launcher = launchers.detect({"OMPI_COMM_WORLD_SIZE": "2"})
    assert launchers.library_for(launcher, {"MPI4PY_LIBMPI": "site.so"}) is None
    monkeypatch.setattr(launchers, "OPEN_MPI_LIBRARY", "libabsent.so")
    with pytest.raises(UsageError, match=r"libabsent\.so was not found"):
        launchers.library_for(launcher, {})


def test_plain_srun_is_refused_and_a_lone_process_in_an_allocation_runs(scripted, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert scripted().code == 0 and summary("run")["layout"]["ranks"] == 1
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert scripted("--out", "other").refused("srun --mpi=pmi2")
    assert not Path("other").exists()


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (["abcd"] * 4, [0, 1, 2, 3]),
        (["a", "b", "c"], [0, 0, 0]),
        (["ab", "ab", "cd", "cd"], [0, 1, 0, 1]),
        (["ab", "a"], [1, 0]),
    ],
)
def test_each_rank_gets_its_own_gpu_whatever_it_is_shown(visible, expected):
    assert assign_gpus(visible) == expected


def test_ranks_never_share_a_gpu():
    with pytest.raises(UsageError, match=r"3 ranks on .* see 2 GPUs"):
        assign_gpus(["ab"] * 3)


@pytest.mark.parametrize(
    ("masks", "threads"), [([range(16)] * 4, 4), ([range(2)] * 4, 1), ([range(6), range(6, 8)], 6), ([range(9)] * 3, 3)]
)
def test_threads_are_the_ranks_share_of_its_cores(monkeypatch, masks, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("benchrunner.engines.group._cpu_quota", lambda: float("inf"))
    assert place_among([set(mask) for mask in masks], 0, 0).threads == threads


def test_doctor_examines_every_rank(launch, cli):
    result = launch(mpirun(2), "doctor", "--json").wait()
    assert (result.code, result.json["verdict"]) == (0, "pass"), result.err
    assert "MPICH" in result.json["mpi"]
    assert [(rank["rank"], rank["all_reduce_ms"] > 0) for rank in result.json["ranks"]] == [(0, True), (1, True)]
    assert "one process" in cli("doctor").out or "no mpirun" in cli("doctor").out


def test_a_dry_run_needs_no_ranks_no_gpu_and_no_weights(cli, tiny_model, tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    for path in [*tiny_model.glob("*.json"), *tiny_model.glob("*.jinja")]:
        (model / path.name).write_bytes(path.read_bytes())
    flags = ("passkey", "--model", model, "--tp", 4, "--device", "cuda", "--dry-run")
    result = cli(*flags)
    assert result.code == 0 and not Path("results").exists()
    for phrase in (
        "1 replica of TP 4",
        "60 examples",
        "<|assistant|>The pass key is\n",
        "fits the window",
        "as low as 86.1%",
    ):
        assert phrase in result.out
    assert cli(*flags, "--json").json["tasks"]["passkey"]["by_length"] == {"256": 20, "512": 20, "1024": 20}
    assert cli(*flags, "--lengths", "2k").refused("does not fit")
    assert "mpi4py.MPI" not in sys.modules
