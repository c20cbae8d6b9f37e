"""--serve: benchrunner starts the server under test, and nothing of it is left afterwards."""

import signal
import socket
from pathlib import Path

import psutil
import pytest

import benchrunner
from benchrunner.engines.builtin.engine import TransformersEngine
from benchrunner.files import secrets
from tests.plain_server import PlainServer
from tests.servers import front, starts
from tests.support import manifest, slow, until

GRID = ("--lengths", 200, "--depth-steps", 2, "--samples", 1, "--threshold", "none")


@pytest.fixture(scope="module")
def url(tiny_model):
    with PlainServer(tiny_model).serving() as pointing:
        yield pointing["base_url"]


@pytest.fixture
def serve(cli, tiny_model):
    return lambda command, *flags: cli(
        "passkey", "--model", tiny_model, *GRID, "--serve", command, "--out", "run", *flags
    )


def all_gone():
    return not any(psutil.pid_exists(pid) for pid, _ in starts())


def test_the_command_is_evidence_and_its_secrets_are_not(serve, cli, url):
    command = f"HF_TOKEN=hf_verysecret A='b c' {front(url)} --api-key 'the key' second-key --cache fp8 --eager"
    result = serve(command)
    assert result.code == 0 and len(starts()) == 1 and all_gone(), result
    assert manifest("run")["identity"]["serve"].endswith("--port {port} --api-key *** *** --cache fp8 --eager")
    assert "--cache fp8" in Path("run/report.html").read_text() and "arguments:" in Path("run/server.log").read_text()
    written = result.out + "".join(path.read_text() for path in Path("run").iterdir())
    assert not any(secret in written for secret in ("hf_verysecret", "the key", "second-key"))

    Path("run").rename("old")
    assert serve(command.replace("fp8 --eager", "auto --graphs 2")).code == 0
    changed = ["--cache fp8 -> --cache auto", "with --graphs 2", "without --eager"]
    assert all(change in cli("compare", "old", "run", "--same").out for change in changed)
    assert cli("report", "old", "run", "--out", "builds.md").code == 0
    assert "flags that changed" in Path("builds.md").read_text()


@pytest.mark.parametrize(
    "words",
    [
        "-hft s3cret",
        "--api-key a1,s3cret",
        "--admin-api-key=a1 s3cret",
        "--api-key -s3cret",
        "--api-k s3cret",
        "-c 'srv --api-key a1 s3cret'",
    ],
)
def test_a_secret_is_masked_however_it_is_spelled(words):
    hidden = secrets.hidden_in_line(f"srv {words} --kv fp8 --override-kv tokenizer.ggml.add_bos_token=bool:false")
    assert "s3cret" not in hidden and hidden.endswith("--kv fp8 --override-kv tokenizer.ggml.add_bos_token=bool:false")


def test_no_proxy_stands_between_and_even_a_short_key_stays_out_of_the_log(serve, url, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        assert serve(f"{front(url)} --api-key zq7", "--stall-timeout", 20).code == 0
    assert "zq7" not in Path("run/server.log").read_text()


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ({"clash": ["--port"]}, ["exit code 1", "do not go together"]),
        ({"hangs": True}, ["not ready after 1 s", "arguments:"]),
        ({"dies_after": 11}, ["exit code 7", "CUDA out of memory"]),
    ],
)
def test_a_server_that_dies_or_hangs_is_invalid_with_the_end_of_its_log(serve, url, plan, words):
    result = serve(front(url, **plan), "--stall-timeout", 1 if "hangs" in plan else 60, "--engine-arg", "retries=0")
    assert result.code == 3 and all_gone(), result
    assert all(word in benchrunner.load("run").reasons[0] for word in words), result


def test_a_stranger_on_the_port_is_not_taken_for_the_server(serve, url, monkeypatch):
    port = int(url.split(":")[2].removesuffix("/v1"))
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: ("127.0.0.1", port))
    assert "did not start, such as" in serve(front(url, hangs=True)).err and all_gone()


def test_bad_commands_are_refused_and_a_dry_run_starts_none(serve, url):
    assert serve("vllm serve").refused("{port}") and serve("x {port} >log").refused("shell")
    assert serve("x '{port}").refused("quotation") and serve("no-such-program {port}").refused("no-such-program")
    assert serve(front(url), "--base-url", url).refused("not both")
    assert serve(front(url), "--engine", "vllm").refused("--engine vllm")
    dry = serve(f"{front(url)} --api-key topsecret", "--dry-run")
    assert dry.code == 0 and "--port {port} --api-key ***" in dry.out and not starts()


def test_it_is_stopped_for_the_reference_and_a_folder_never_starts_it(tiny_model, url, monkeypatch):
    load, seen = TransformersEngine.load, []
    monkeypatch.setattr(TransformersEngine, "load", lambda *args: seen.append(all_gone()) or load(*args))
    assert benchrunner.audit(model=tiny_model, serve=front(url), quick=True, out="run").verdict == "pass"
    assert benchrunner.explain("run").verdict == benchrunner.audit("run", fresh=True).verdict == "pass"
    assert seen and all(seen) and len(starts()) == 1


def test_a_plan_starts_its_baseline_and_then_its_candidate(cli, tiny_model, url):
    run = '[[run]]\ntasks = ["passkey"]\nlengths = [200]\ndepth_steps = 6\nsamples = 1\nthreshold = "none"\n'
    plan = f'model = "{tiny_model}"\nserve = "{front(url)} --new"\n[baseline]\nsame = true\n'
    Path("plan.toml").write_text(plan + run)
    assert cli("signoff", "plan.toml").refused("the candidate itself")
    Path("plan.toml").write_text(
        f'{plan}serve = "{front(url)} --old"\n{run}[audit]\nquick = true\nagainst = "itself"\n'
    )
    dry = cli("signoff", "plan.toml", "--dry-run")
    assert "--old" in dry.out and "--new" in dry.out and not starts(), dry
    result = cli("signoff", "plan.toml", "--out", "run")
    assert result.code == 0 and [words[-1] for _, words in starts()] == ["--old", "--new"] and all_gone(), result


def test_a_batch_job_gives_the_server_one_task_with_all_gpus_and_stores_no_key(cli, tiny_model):
    job = ("--", "passkey", "--model", tiny_model, "--serve", "vllm serve m --port {port} --api-key topsecret")
    script = cli("slurm", "--gpus-per-node", 8, *job).out
    assert "--ntasks-per-node=1\n" in script and "--cpus-per-task=32" in script and "topsecret" not in script
    assert cli("slurm", "--nodes", 2, *job).refused("--nodes 1")


@pytest.mark.parametrize("number", [signal.SIGKILL, slow(signal.SIGTERM), slow(signal.SIGINT)])
def test_no_process_of_the_server_outlives_the_job(launch, tiny_model, url, number):
    job = launch([], "passkey", "--model", tiny_model, "--serve", front(url, hangs=True, orphan=True), "--out", "run")
    until(lambda: any(process.name() == "sleep" for process in job.survivors()), 60, "the server's detached child")
    job.process.send_signal(number)
    assert job.wait().code == (-9 if number == signal.SIGKILL else 75)  # which also waits for every marked process
