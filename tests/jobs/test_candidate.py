"""What is signed is what was named, and what was tested."""

import shutil
from pathlib import Path

import pytest

from benchrunner.engines import sources
from tests.support import manifest, rows, summary

RUN = '[[run]]\nname = "keys"\ntasks = ["passkey"]\nlengths = [300]\ndepth_steps = 5\nsamples = 1\n'
MORE = RUN.replace("keys", "more").replace("300", "400")


@pytest.fixture
def signoff(cli, tiny_model):
    def run(server, text, *flags, out="out"):
        Path("plan.toml").write_text(f'engine = "openai"\nbase_url = "{server.url}"\nmodel = "{tiny_model}"\n{text}')
        return cli("signoff", "plan.toml", "--out", out, *flags)

    return run


def test_another_model_does_not_keep_the_plans_served_name(signoff, stub, tiny_model):
    server, plan = stub(), f'engine_arg = {{served_model = "old"}}\n{RUN}'
    assert signoff(server, plan).code == 0 and {sent["model"] for sent in server.requests} == {"old"}
    server.requests.clear()
    shutil.copytree(tiny_model, "new")
    assert signoff(server, plan, "--model", "new").code == 0 and {sent["model"] for sent in server.requests} == {"new"}


def test_the_page_leads_with_what_the_server_says_and_another_build_cannot_resume(signoff, stub, cli):
    pages = {"/version": {"version": "0.35.1"}}
    server = stub(pages=pages, window=1024)
    assert signoff(server, RUN).code == 0 and cli("report", "out", "--out", "page.md").code == 0
    page = Path("page.md").read_text()
    assert page.index("served") < page.index("0.35.1") < page.index("Taken for")
    pages["/version"] = {"version": "0.36.0"}
    assert signoff(server, RUN, "--resume").refused("the server's build (0.35.1 -> 0.36.0)")


def test_max_says_whose_window_it_is(signoff, stub):
    result = signoff(stub(window=512), RUN.replace("[300]", '["max"]'))
    (line,) = [line for line in result.out.splitlines() if line.startswith("Verdict")][-1:]
    assert result.code == 0 and "server's window of 512 tokens, where the model has 1024" in line


@pytest.mark.parametrize("spelling", [lambda url: url + "/", lambda url: url.replace("127.0.0.1", "localhost")])
def test_a_server_is_not_its_own_baseline_under_another_spelling(signoff, stub, spelling):
    server = stub()
    assert signoff(server, f'{RUN}[baseline]\nbase_url = "{spelling(server.url)}"').refused("the candidate itself")
    assert signoff(server, f'{RUN}[baseline]\nengine_arg = {{served_model = "any"}}').refused("the candidate itself")


def test_a_checkpoint_is_not_its_own_baseline_as_a_copy(cli, tiny_model):
    shutil.copytree(tiny_model, "copy")
    Path("plan.toml").write_text(f'model = "{tiny_model}"\n{RUN}[baseline]\nmodel = "copy"\nsame = true')
    assert cli("signoff", "plan.toml").refused("the candidate itself")


@pytest.mark.parametrize("changed", ["mine.py", "my_kernels.py"])
def test_a_plug_in_whose_code_changed_does_not_reuse_its_records(cli, tiny_model, monkeypatch, tmp_path, changed):
    monkeypatch.syspath_prepend(tmp_path)
    module = f"mine_{changed[:-3]}"  # a name is imported once in a process
    Path(f"{module}.py").write_text("from tests.scripted import Scripted\ndef later():\n    import my_kernels\n")
    Path("my_kernels.py").write_text("TILE = 16\n")
    command = ("passkey", "--engine", f"{module}:Scripted", "--model", tiny_model, "--lengths", 256, "--out", "run")
    assert cli(*command).code == 0 and cli(*command, "--json").json["examples"]["generated"] == 0
    with Path(changed.replace("mine", module)).open("a") as file:
        file.write("TILE = 32\n")
    assert cli(*command).refused("engine_code") and cli(*command, "--resume").refused("engine_code")


def test_a_refused_sign_off_moves_no_finished_run(signoff, stub):
    server = stub()
    server.script = [*[lambda reply: None] * 7, 400]
    assert signoff(server, RUN + MORE).code == 3
    assert signoff(server, RUN + MORE).refused("--resume") and len(rows("out/keys")) == 5
    assert signoff(server, RUN + MORE.replace("400", "9000"), "--fresh").code == 2 and len(rows("out/keys")) == 5
    assert signoff(server, RUN + MORE, "--resume").code == 0 and len(server.requests) == 11
    assert manifest("out/keys")["earlier"]


def test_two_sign_offs_are_compared_on_all_that_the_baseline_tested(signoff, stub, cli, monkeypatch):
    monkeypatch.setattr("benchrunner.audits.probes.short_prompts.PERIOD", 8)
    server = stub(logprob=-0.1)
    for out, plan in {"whole": RUN + MORE, "again": RUN + MORE, "less": RUN}.items():
        assert signoff(server, plan, out=out).code == 0
    assert cli("compare", "whole", "again", "--same").code == 0
    less = cli("compare", "whole", "less", "--same")
    assert less.code == 4 and "left out the baseline's more" in less.out
    # The stub does not compute the model that it is taken for.
    signoff(server, f"{RUN}{MORE}[audit]\nlengths = [256]", out="audited")
    assert summary("audited")["runs"]["audit"]["verdict"] != "pass"
    assert "[audit]" in (audited := cli("compare", "whole", "audited", "--same")).out and audited.code in (1, 3)


def test_an_installed_engine_behind_a_plug_in_counts_as_its_code(tmp_path, monkeypatch):
    (package := tmp_path / "site-packages/their_engine").mkdir(parents=True)
    for name in ("__init__.py", "kernels.py"):
        (package / name).write_text("")
    Path("thin.py").write_text("import importlib\nengine = importlib.import_module('their_engine')")
    monkeypatch.syspath_prepend(tmp_path), monkeypatch.syspath_prepend(package.parent)
    before = sources.identity("thin")
    (package / "kernels.py").write_text("TILE = 32")
    assert sources.identity("thin") != before


def test_one_server_can_be_its_own_baseline_with_its_cache_off(signoff, stub):
    assert signoff(stub(logprob=-0.1), f"{RUN}[baseline]\nprefix_reuse = false\nsame = true").code == 0
