import hashlib
import shutil
import time
from pathlib import Path

import pytest

import benchrunner
from benchrunner.jobs.signoff.plan_file import read_plan
from tests.support import ROOT, SCRIPTED, manifest, mpirun, rows, summary

RUNS = """
[[run]]
tasks = ["passkey"]
lengths = [256, 300]
depth-steps = 3
{gate}
[[run]]
name = "digits"
tasks = "number_string"
lengths = "500"
{gate}
"""


@pytest.fixture
def signoff(cli, tiny_model):
    Path("plans").mkdir()
    shutil.copytree(tiny_model, "plans/model")

    def run(text, *flags):
        Path("plans/release.toml").write_text(text)
        return cli("signoff", "plans/release.toml", "--out", "out", *flags)

    return run


def scripted_plan(args="", gate=""):
    return f'model = "model"\nengine = "{SCRIPTED}"\nengine_arg = {{ {args} }}\n' + RUNS.format(gate=gate)


def test_a_plan_loads_once_resumes_and_gives_one_verdict(signoff, monkeypatch):
    monkeypatch.setenv("SCRIPTED_LOG", "engine.log")
    with monkeypatch.context() as patch:
        patch.setenv("SCRIPTED_FAULT", "raise 0 15")
        assert (signoff(scripted_plan()).code, summary("out")["verdict"]) == (3, "invalid")
    assert Path("engine.log").read_text().count("load") == 1
    result = signoff(scripted_plan(), "--json")
    assert (result.code, result.json) == (0, summary("out"))
    assert [run["examples"]["generated"] for run in result.json["runs"].values()] == [0, 18]
    failing = signoff(scripted_plan("sees = 310"), "--fresh", "--json")
    assert failing.code == 1 and failing.json["reasons"][0].startswith("[digits] number_string at 500")
    assert "FAIL" in Path("out/report.html").read_text()


def test_a_sign_off_does_not_stand_without_its_runs(signoff):
    assert signoff(scripted_plan()).code == 0
    shutil.rmtree("out/digits")
    assert benchrunner.load("out").verdict == "invalid"


def test_a_statistical_fail_is_corrected_for_every_run(signoff):
    assert signoff(scripted_plan(gate="confidence = 0.95")).code == 4
    assert manifest("out/digits")["gates"]["tests"] == 3


def test_checks_are_part_of_the_verdict_and_are_not_repeated(signoff, cli, monkeypatch):
    plan = 'model = "model"\ndtype = "float32"\nengine = "tests.planted:Planted"\n' + RUNS.format(
        gate='threshold = "none"'
    )
    plan += "[check.parity]\nlengths = [100]\n"
    assert signoff(plan, "--json").json["checks"]["parity"]["verdict"] == "pass"
    again = signoff(plan)
    assert again.code == 0 and "already done" in again.out and "engine is ready" not in again.out
    monkeypatch.setenv("PLANTED", "perturbed_weight")
    assert signoff(plan + "atol = 0.01\n").code == 1
    assert cli("report", "out", "--out", "out.xml").code == 0 and 'name="check parity"' in Path("out.xml").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RUNS.format(gate=""), "must name its `model`"),
        ('model = "model"', "no [[run]]"),
        ("modle = 1\n" + scripted_plan(), "Did you mean model?"),
        (scripted_plan(gate="treshold = 50"), "Did you mean threshold?"),
        (scripted_plan(gate="fail_fats = false"), "Did you mean fail_fast?"),
        (scripted_plan(gate="threshold = 0.99"), "run 1: --threshold 0.99 is ambiguous"),
        (scripted_plan(gate="threshold = false"), "threshold"),
        (scripted_plan(gate="tp = 2"), "'tp' in this table. It belongs at the top"),
        ("samples = 1\n" + scripted_plan(), "It belongs in a [[run]]"),
        (scripted_plan() + "[check.party]", "Did you mean parity?"),
        (scripted_plan() + '[[run]]\ntasks = ["passkey"]', "`name` of its own"),
        (scripted_plan() + '[[run]]\ntasks = ["kv_retrieval"]\nlengths = "1m"', "does not fit"),
        (scripted_plan() + "[check.parity]", "needs the log-probabilities"),
        ("model = ", "Cannot parse"),
    ],
    ids=lambda value: value[:25],
)
def test_a_bad_plan_is_refused_before_anything_runs(signoff, text, message):
    assert signoff(text).refused(message)
    assert rows("out/passkey") == []


def test_a_format_1_plan_is_read_and_can_be_queued(cli):
    result = cli("slurm", "--gpus-per-node", 4, "--", "signoff", ROOT / "tests/fixtures/plan-1.toml")
    assert result.code == 0 and " signoff " in result.out


@pytest.mark.system
def test_the_example_passes_on_the_default_model(launch):
    result = launch(mpirun(2), "signoff", ROOT / "examples/signoff.toml", "--json").wait(540)
    assert (result.code, list(result.json["checks"]), len(result.json["runs"])) == (0, ["parity", "sampler"], 2), (
        result.err
    )


def paired_plan(table):
    return (
        f'engine = "{SCRIPTED}"\nengine_arg = {{ logprob = -0.5, api_key = "hunter2-hunter2" }}\n{table}\n'
        + RUNS.format(gate="")
    )


def test_a_plan_runs_its_baseline_first_and_its_report_opens_on_both(signoff, cli, monkeypatch):
    monkeypatch.setattr("tests.scripted.Scripted.weights_identity", lambda self: Path(self.settings.model).name)
    shutil.copytree("plans/model", "new")
    plan = paired_plan('[baseline]\nmodel = "../plans/model"\nsame = true')
    assert signoff(plan).refused("--model") and signoff(plan, "--model", "plans/../plans/model").refused("itself")
    dry = signoff(plan, "--model", "new", "--dry-run", "--json")
    assert list(dry.json["tasks"]) == ["passkey/passkey", "digits/number_string"] and not Path("out/digits").exists()
    result = signoff(plan, "--model", "new", "--json")
    assert result.code == 0 and len(rows("out/baseline/passkey")) == 12, result.err
    cli("report", "out", "--out", "out.md", "--out", "out.xml")
    digest = hashlib.sha256(plan.encode()).hexdigest()
    for name, verdict in (("out/report.html", "PASS"), ("out.md", "PASS"), ("out.xml", "<testcase")):
        text = Path(name).read_text()
        marks = ["new", "TP 1", "plans/model", digest, "depth-steps = 3", verdict, "at least 99%"]
        assert [text.index(mark) for mark in marks] == sorted(text.index(mark) for mark in marks), name
    assert not any(b"hunter2" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    other = signoff(
        paired_plan("[baseline]\nengine_arg = { logprob = -0.1 }\nsame = true"), "--model", "new", "--fresh"
    )
    assert other.code == 1 and "drift" in other.out


def test_a_baseline_that_breaks_ends_the_sign_off(signoff):
    result = signoff(paired_plan("[baseline]\nengine_arg = { error = true }"), "--model", "plans/model", "--json")
    assert result.code == 3 and result.json["reasons"][0].startswith("[baseline/passkey]") and not rows("out/passkey")


def test_sign_offs_are_compared_and_drawn_over_time(signoff, cli):
    for name, logprob in (("monday", -0.5), ("tuesday", -0.5), ("wednesday", -0.1)):
        assert signoff(scripted_plan(f"logprob = {logprob}"), "--out", name).code == 0
    assert cli("compare", "monday", "tuesday", "--same").code == 0
    result = cli("compare", "monday", "wednesday", "--same", "--out", "c.xml", "--out", "c.html", "--json")
    assert (result.code, list(result.json["tasks"])) == (1, ["passkey/passkey", "digits/number_string"])
    assert Path("c.xml").read_text().count("<failure") == 3 and "the sign-off monday" in Path("c.html").read_text()
    assert cli("compare", "monday", "tuesday/digits").refused("such as monday/passkey")
    assert cli("report", "wednesday", "monday", "tuesday", "--out", "all.html", "--out", "all.csv").code == 0
    page = Path("all.html").read_text()
    assert "The first bad build is wednesday." in page and page.count('class="first-bad"') == 3


@pytest.mark.system
def test_an_audit_is_part_of_a_sign_off(signoff, monkeypatch):
    monkeypatch.setenv("PLANTED", "positions_off_by_one_in_decode")
    plan = (
        'model = "model"\nengine = "tests.planted:Planted"\n[audit]\nlengths = [256]\n[check.parity]\nlengths = [100]\n'
    )
    result = signoff(plan, "--json")
    assert (result.code, result.json["runs"]["audit"]["verdict"]) == (1, "fail"), result.err
    assert (
        '"pass"' not in Path("out/checks.json").read_text()
        and "Mean error in log" in Path("out/report.html").read_text()
    )


@pytest.mark.parametrize("name", ["new-engine", "quantized", "nightly"])
def test_the_worked_plans_can_be_planned(cli, smol, name):
    result = cli("signoff", ROOT / f"examples/{name}.toml", "--dry-run", "--json")
    assert (result.code, {task["best_verdict"] for task in result.json["tasks"].values()}) == (0, {"pass"}), result.err


def test_a_runs_own_gate_keeps_what_it_does_not_overrule(tmp_path):
    def gates(own):
        text = f'model = "a"\n[baseline]\ntp = 1\nsame = true\ntolerance = 0.01\n[[run]]\ntasks = "passkey"\n{own}'
        Path("plan.toml").write_text(text + '\n[[run]]\ntasks = "number_string"\n# api_key = "hunter3-hunter3"')
        plan = read_plan(Path("plan.toml"), {})
        assert "hunter3" not in plan.file.text
        return plan.runs["passkey"].gates.same, plan.runs["passkey"].gates.tolerance

    assert gates("same = true") == gates(f'baseline = "{tmp_path}"') == (True, 0.01)
    assert gates("margin = 5") == gates("same = false") == (False, None)


def test_a_server_is_not_its_own_baseline_under_another_name(signoff, stub):
    shutil.copytree("plans/model", "last")
    plan = f'model = "model"\nengine = "openai"\nbase_url = "{stub().url}"\n' + RUNS.format(gate="")
    assert signoff(plan, "--baseline-model", "last").refused("itself", "base_url")


def test_a_comparison_is_no_sign_off_and_a_looser_one_erases_no_failure(signoff, cli):
    signoff(scripted_plan("logprob = -0.5"), "--out", "monday"), signoff(scripted_plan("logprob = -0.4"))
    assert cli("compare", "monday", "out", "--same", "--tolerance", 0.01).code == 1
    assert cli("compare", "monday", "out", "--same", "--tolerance", 1, "--out", "c.md").code == 0
    assert Path("c.md").read_text().startswith("# Comparison") and "own verdict is pass" in Path("c.md").read_text()
    Path("killed").mkdir()
    assert (
        cli("report", "monday", "killed", "out", "--out", "all.md", "--out", "all.html", "--out", "all.xml").code == 0
    )
    assert "The first bad build is out." in Path("all.md").read_text() and "INVALID" in Path("all.md").read_text()


def test_a_part_that_was_run_again_on_its_own_voids_the_sign_off(signoff, scripted, monkeypatch):
    assert signoff(scripted_plan()).code == 0
    time.sleep(1)  # a start is stored to the second
    assert scripted("--out", "out/passkey", "--fresh").code == 0
    assert "run again" in benchrunner.load("out").reasons[0]
