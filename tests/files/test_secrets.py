import json
from pathlib import Path

import pytest

from benchrunner.files import secrets
from tests.support import manifest


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())


def everything_stored():
    return "".join(path.read_text() for path in Path().rglob("*") if path.is_file())


LONG_KEY = "sk-test-" + "Zq7xW" * 4
ARGUMENTS = [
    "accessToken=SECRET",
    "hf_token=SECR",
    'body={"clientSecret": "SECR"}',
    'servers=[{"api_key": "SECRET"}, "http://u:p@SECRET@127.0.0.1/x"]',
    'flags=["--api-key", "SECRET", "--token=SECRET2"]',
    'headers=[["X-Api-Key", "SECRET"], "Authorization: Bearer SECRET2"]',
    'credentials={"user": "me", "pin": ["SECRET"]}',
    'nested="{\\"password\\": \\"SECRET\\"}"',
    'headers=["Authorization: Token SECRET", "Cookie: sid=SECRET2", {"name": "x-api-key", "value": "SECRET3"}]',
    'body={"accessTokens": ["SECR"], "passwords": "SECR", "apiKey2": "SECR", "secretValue": "SECR"}',
    "start=serve --api-key SECRET",
    "cache=redis://:a/SECRET@host",
    "url=https://me:SECRET/@host/v1?sig=SECRET2",
]


@pytest.mark.parametrize("argument", ARGUMENTS)
def test_no_secret_reaches_a_folder_or_a_job_script(scripted, cli, argument):
    assert scripted("--stop", 2, "--engine-arg", argument).code == 0
    assert scripted("--stop", 2, f"--engine-arg={argument}", "--json").json["examples"]["resumed"] == 2
    assert (
        cli("slurm", "--script", "job.sbatch", "--", *manifest("run")["command"][1:6], "--engine-arg", argument).code
        == 0
    )
    assert "SECR" not in everything_stored()


def test_a_job_takes_its_secrets_from_its_environment(cli, stub, tiny_model, monkeypatch):
    server = stub()
    url = server.url.replace("//", "//me:SECRET1@")
    words = ["passkey", "--engine", "openai", "--model", str(tiny_model), "--lengths", "256", "--stop", "1"]
    words += ["--base-url", url, '--engine-arg=extra_body={"apiKey": "SECRET2"}']
    stored, variables = secrets.moved_to_environment(words)
    assert "SECRET" not in " ".join(stored)
    assert cli(*stored).refused("BENCHRUNNER_HIDDEN_1", "not set")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cli(*stored).code == 0 and server.requests[0]["apiKey"] == "SECRET2" and "SECRET" not in everything_stored()
    assert cli("slurm", "--sbatch-arg=--export=ALL,HF_TOKEN=abc", "--", "passkey").refused("would store a secret")


def test_a_servers_error_is_scrubbed_before_it_is_shortened(cli, stub, tiny_model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", " sk-SECRET" + "x" * 600)
    server = stub(always=400)
    flags = ("--engine", "openai", "--base-url", server.url, "--model", tiny_model, "--lengths", 256)
    result = cli("passkey", *flags)
    assert result.code == 3 and "scripted 400" in result.err and "SECRET" not in everything_stored() + result.err


def test_a_secret_that_an_earlier_release_stored_is_gone_once_the_run_resumes(scripted):
    scripted("--stop", 2, accessToken="SECRET")
    path = Path("run/manifest.json")
    path.write_text(path.read_text().replace(secrets.HIDDEN, "SECRET"))
    assert scripted("--stop", 2, "--json", accessToken="SECRET").json["examples"]["resumed"] == 2
    assert "SECRET" not in everything_stored()


@pytest.mark.parametrize(
    "text", ['{"error": "bad", "api_key": "SECR"}', "{'accessToken': 'SECR'}", "x-api-key: SECR", "token=SECR&a=b"]
)
def test_text_that_marks_a_secret_loses_it(text):
    assert "SECR" not in secrets.scrub(text)


def test_ordinary_text_and_settings_stay_as_they_are():
    texts = ["The pass key: 71432", "--config takes KEY=VALUE.", "max_tokens=12", "http://localhost:8000/v1/a@b"]
    texts.append("docker://ubuntu:noble@sha256:0123")
    assert list(map(secrets.scrub, texts)) == texts
    settings = {"max_tokens": 5, "tokenizer": "a", "keyframes": [1, 2], "stop": json.dumps({"a": 1}, indent=1)}
    assert secrets.hidden_in(settings) == settings


@pytest.mark.parametrize(
    ("key", "kept"),
    [(LONG_KEY, slice(None)), (LONG_KEY, slice(14)), (LONG_KEY, slice(8, None)), ("ZqxWvsecretQz", slice(None))],
)
def test_a_key_that_a_server_writes_into_its_reply_reaches_no_file(cli, stub, tiny_model, monkeypatch, key, kept):
    monkeypatch.setenv("OPENAI_API_KEY", key)

    def complain(reply):
        reply["choices"][0]["text"] = f"Bad key {key[kept]}"
        del reply["usage"]["completion_tokens"]

    engine = ("--engine", "openai", "--base-url", stub(always=complain).url, "--model", tiny_model)
    result = cli("passkey", *engine, "--lengths", 300, "--max-new-tokens", 48, "--out", "run")
    assert result.code == 3 and cli("report", "run", "--out", "scores.csv").code == 0
    assert key[kept] not in everything_stored() + result.out + result.err
