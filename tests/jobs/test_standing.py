"""A failure outlives a looser judgment, and a pass does not outlive its evidence."""

import re
import shutil
import time
from pathlib import Path

import pytest

import benchrunner
from tests.support import summary

FEW = ("--lengths", 512, "--depth-steps", 5, "--samples", 1)


def is_green(cli, *folders):
    assert cli("report", *folders, "--out", "report.xml", "--out", "report.md").code == 0
    return not re.search("<failure|<error", Path("report.xml").read_text())


def test_a_looser_threshold_leaves_the_failure_in_the_folder(scripted, cli):
    assert scripted(*FEW, sees=300).code == 1
    looser = scripted(*FEW, "--threshold", 20, sees=300)
    assert looser.code == 0 and "Verdict: PASS" in looser.out and "failures/" in summary("run")["scope"][0]
    assert benchrunner.load("run").verdict == "fail" and not is_green(cli, "run")
    assert "FAIL" in Path("run/report.html").read_text()


def test_a_failure_outlives_a_refused_rerun_and_goes_with_its_records(scripted):
    assert scripted(*FEW, sees=300).code == 1
    assert scripted(*FEW).refused("engine_args")
    assert scripted(*FEW, "--threshold", "none", sees=300).code == 0 and benchrunner.load("run").verdict == "fail"
    assert scripted(*FEW, "--fresh").code == 0 and benchrunner.load("run").verdict == "pass"


def test_another_builds_records_are_not_this_runs(scripted, cli):
    scripted(*FEW, "--out", "good"), scripted(*FEW, sees=300)
    shutil.copy("run/preds_passkey.jsonl", "bad.jsonl")
    shutil.copy("good/preds_passkey.jsonl", "run")
    assert cli("score", "run").code == 3 and scripted(*FEW, sees=300).refused("not those that this run recorded")
    shutil.copy("bad.jsonl", "good/preds_passkey.jsonl")
    assert benchrunner.load("good").verdict == "invalid" and not is_green(cli, "good")


def test_a_pass_against_a_baseline_that_has_changed_is_invalid(scripted, cli):
    scripted(*FEW, "--out", "trusted", logprob=-0.1)
    assert scripted(*FEW, "--baseline", "trusted", "--same", logprob=-0.1).code == 0 and is_green(cli, "run")
    scripted(*FEW, "--out", "trusted", "--fresh", logprob=-2)
    assert not is_green(cli, "run") and "has changed" in Path("report.md").read_text()


@pytest.mark.parametrize("order", [("monday", "tuesday"), ("tuesday", "monday")])
def test_the_history_blames_the_later_build(scripted, cli, order):
    scripted(*FEW, "--out", "monday", logprob=-0.1)
    time.sleep(1)  # a start is noted in whole seconds
    scripted(*FEW, "--out", "tuesday", logprob=-2)
    assert cli("compare", *order, "--same").code == 1
    assert not is_green(cli, "monday", "tuesday") and "first bad build is tuesday" in Path("report.md").read_text()


@pytest.mark.parametrize("refused", [["nowhere", "--same"], ["run", "--no-such-flag"]])
def test_a_refused_compare_leaves_no_old_report(scripted, cli, refused):
    scripted(*FEW, "--out", "base", logprob=-0.1), scripted(*FEW, logprob=-0.1)
    assert cli("compare", "base", "run", "--same", "--out", "junit.xml").code == 0 and Path("junit.xml").exists()
    assert cli("compare", "base", *refused, "--out", "junit.xml").code == 2 and not Path("junit.xml").exists()


def test_a_failed_replay_outlives_a_resume(cli, stub, tiny_model):
    """The stub solves the task, which the model that it claims to be could not."""
    command = ("passkey", "--engine", "openai", "--base-url", stub().url, "--model", tiny_model, *FEW, "--out", "run")
    assert cli(*command).code == 0 and cli("audit", "run").code == 1
    assert cli(*command, "--resume").code == 0
    assert benchrunner.load("run").verdict == "fail" and not is_green(cli, "run")


def test_a_looser_kl_limit_leaves_the_failed_one(cli, tiny_model, monkeypatch):
    monkeypatch.setattr("benchrunner.audits.probes.short_prompts.PERIOD", 8)
    build = ("--model", tiny_model, "--config", "rope_theta=5.0", "--reference-model", tiny_model, "--lengths", 256)
    assert cli("audit", *build, "--max-kl", 1e-6, "--out", "run").code == 1
    assert cli("audit", "run", "--max-kl", 5).code == 0
    assert not is_green(cli, "run") and "1e-06" in Path("report.md").read_text()


def test_a_run_that_gave_no_answer_takes_none_from_another(scripted, cli):
    assert scripted(*FEW, "--out", "good").code == 0 and scripted(*FEW, error=True).code == 3
    shutil.copy("good/preds_passkey.jsonl", "run")
    assert cli("score", "run").code == 3 and scripted(*FEW, error=True).refused("not those that this run recorded")


def test_a_noisier_floor_or_a_new_baseline_leaves_the_failure(scripted, cli):
    for name, logprob in {"base": -1, "quiet": -1.001, "noisy": -1.1}.items():
        scripted(*FEW, "--out", name, logprob=logprob)
    scripted(*FEW, logprob=-1.1)
    codes = [cli("compare", "base", "run", "--same", "--noise-floor", floor).code for floor in ("quiet", "noisy")]
    assert codes == [1, 0] and benchrunner.load("run").verdict == "fail"
    gate = (*FEW, "--baseline", "base", "--same", "--out", "bad")
    assert scripted(*gate, logprob=-2).code == 1
    scripted(*FEW, "--out", "base", "--fresh", logprob=-2)
    assert scripted(*gate, logprob=-2).code == 0 and benchrunner.load("bad").verdict == "fail"


def test_an_undecided_comparison_or_a_baseline_that_grew_leaves_a_pass(scripted, cli):
    scripted(*FEW, "--out", "base", logprob=-1), scripted(*FEW, "--baseline", "base", "--same", logprob=-1)
    assert cli("compare", "base", "run").code == 4
    assert scripted(*FEW, "--samples", 2, "--out", "base", logprob=-1).code == 0
    assert benchrunner.load("run").verdict == "pass"


def test_a_search_keeps_its_failure(cli, script_flags):
    search = ("search", "passkey", *script_flags, "--lengths", "400,512", "--engine-arg", "sees=250", "--out", "run")
    assert cli(*search).code == 1 and cli(*search, "--threshold", 10).code == 0
    assert benchrunner.load("run").verdict == "fail"
    assert cli(*search, "--threshold", 10, "--fresh").code == 0 and benchrunner.load("run").verdict == "measured"


@pytest.mark.parametrize(
    ("failing", "looser"),
    [
        (
            "[check.perplexity]\ntext = 'text.txt'\nreference_ppl = 20",
            "[check.perplexity]\ntext = 'text.txt'\ntolerance = 5",
        ),
        ("[[run]]\nname = 'a'\nthreshold = 99\nRUN", "[[run]]\nname = 'b'\nthreshold = 'none'\nRUN"),
    ],
)
def test_a_looser_plan_leaves_a_sign_offs_failure(cli, tiny_model, failing, looser):
    def signoff(plan, *flags):
        run = "tasks = ['passkey']\nlengths = [200]\ndepths = [0]"
        Path("plan.toml").write_text(f"model = '{tiny_model}'\n{plan.replace('RUN', run)}")
        return cli("signoff", "plan.toml", "--out", "out", *flags)

    Path("text.txt").write_text("The pilot asked for the ninth berth. " * 20)
    assert signoff(failing).code == 1
    again = signoff(looser)
    assert again.code == 0 and "failures/" in again.out and benchrunner.load("out").verdict == "fail"
    assert signoff(looser, "--fresh").code == 0 and benchrunner.load("out").verdict.exit_code == 0
