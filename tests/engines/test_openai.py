import time
from email.utils import formatdate
from pathlib import Path

import httpx
import pytest

from benchrunner.engines.openai.client import _asked_wait
from tests import gguf_file
from tests.servers import serving
from tests.support import BIN, SMOL, manifest, need, rows, summary


@pytest.fixture
def against(cli, tiny_model):
    def run(server, *flags):
        grid = ("--lengths", "256,512", "--depths", "0,100")
        return cli(
            "passkey",
            "--engine",
            "openai",
            "--base-url",
            server.url,
            "--model",
            tiny_model,
            *grid,
            "--out",
            "run",
            *flags,
        )

    return run


def choice(**changes):
    return lambda reply: reply["choices"][0].update(changes)


@pytest.mark.parametrize("kind", ["ids", "text", "chat"])
def test_the_server_reads_the_same_tokens_with_one_bos_whatever_it_takes(against, stub, kind):
    server = stub(takes=[kind])
    assert against(server).code == 0
    assert f"{kind} input" in manifest("run")["identity"]["engine_version"]
    assert sorted(len(sent["ids"]) for sent in server.requests) == sorted(
        row["input_lengths"][0] for row in rows("run")
    )
    assert all(sent["ids"][0] == 1 and sent["ids"].count(1) == 1 for sent in server.requests)


def test_the_budget_and_greedy_settings_are_always_sent_and_extensions_only_where_known(against, stub):
    known, unknown = stub(), stub(owner="someone")
    against(known, "--max-new-tokens", 77)
    assert {(r["max_tokens"], r["temperature"], r["repetition_penalty"]) for r in known.requests} == {(77, 0, 1)}
    against(unknown)
    assert unknown.requests[0].keys() - {"ids", "beside"} == {"model", "prompt", "max_tokens", "temperature"}
    assert against(unknown, "--temperature", 1, "--top-k", 5).refused("--top-k")


def test_a_context_that_is_too_small_is_found_with_the_first_request(against, stub):
    listed, silent = stub(window=300), stub(rejects_above=300)
    assert against(listed).refused("512", "300") and listed.requests == []
    result = against(silent, "--concurrency", 4)
    assert result.code == 3 and "maximum context length" in result.err
    assert len(silent.requests) == 1


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        ({"keeps": 300}, "counted 300 prompt tokens"),
        ({"always": lambda reply: reply.pop("usage")}, "no usage.prompt_tokens"),
        ({"always": lambda reply: reply.pop("choices")}, "not a completion"),
        ({"always": choice(finish_reason="abort", text="")}, "'abort'"),
        ({"always": choice(finish_reason="length")}, "ran out of context"),
        ({"always": choice(text="The pass key is 12345. " * 50)}, "may echo the prompt"),
        ({"always": 503}, "failed 6 times"),
    ],
)
def test_a_server_fault_is_invalid_not_a_low_score(against, stub, behaviour, cause):
    result = against(stub(**behaviour))
    assert result.code == 3 and cause in result.err
    assert summary("run")["tasks"]["passkey"]["n"] == 0


def test_a_stated_tolerance_admits_a_server_with_a_private_tokenizer(against, stub):
    server = stub(always=lambda reply: reply["usage"].update(prompt_tokens=reply["usage"]["prompt_tokens"] + 5))
    assert against(server).code == 3
    assert against(server, "--engine-arg", "count_tolerance=0.05").code == 0


def test_passing_troubles_are_retried_and_a_bad_request_is_not(against, stub):
    server = stub()
    server.script = [429, 500, "drop", 503]
    assert (against(server).code, len(server.requests)) == (0, 12)
    server.script = [400]
    assert (against(server).code, len(server.requests)) == (3, 13)


@pytest.mark.parametrize("content", [None, "<think>The key is {key}"])
def test_a_null_or_unfinished_thought_is_cut_off_and_earns_nothing(against, stub, content):
    def think(reply):
        message = reply["choices"][0]["message"]
        message["content"] = content and content.format(key=message["content"])

    server = stub(takes=["chat"], always=think)
    result = against(server)
    assert result.code == 1 and "--max-new-tokens" in result.out and len(server.requests) == 8
    assert {(row["outcome"], row["score"]) for row in rows("run")} == {("cut_off", 0)}


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_thinking_is_turned_off_and_a_reply_that_is_only_reasoning_is_no_miss(against, stub, field):
    server = stub(takes=["chat"], always=choice(message={"content": None, field: "Let me see"}))
    result = against(server)
    assert result.code == 3 and "only reasoning" in result.err
    assert server.requests[0]["chat_template_kwargs"] == {"enable_thinking": False}


def test_the_probe_is_shaped_like_the_requests(against, stub):
    server = stub()
    assert against(server, "--engine-arg", 'extra_body={"priority": 1, "temperature": null}').code == 0
    assert all(sent["priority"] == 1 and "temperature" not in sent for sent in (*server.probes, *server.requests))


def test_lmdeploy_is_told_that_top_k_is_off(against, stub):
    server = stub(owner="lmdeploy")
    assert against(server, "--temperature", 0.7).code == 0
    assert {sent["top_k"] for sent in server.requests} == {0}


def test_retry_after_is_read_as_seconds_or_as_a_date():
    in_two_minutes = formatdate(time.time() + 120, usegmt=True)
    for stated in ("120", in_two_minutes):
        assert _asked_wait(httpx.Response(429, headers={"Retry-After": stated})) == pytest.approx(120, abs=10)


def test_concurrency_is_used_and_recorded(against, stub):
    server = stub(seconds=0.3)
    assert against(server, "--concurrency", 3).code == 0
    assert (server.peak, manifest("run")["settings"]["engine"]["concurrency"]) == (3, 3)
    assert all(row["prediction"] == row["ground_truth"] for row in rows("run"))


def test_a_broken_build_at_the_same_address_does_not_inherit_the_pass(against, stub):
    server = stub()
    assert against(server).code == 0
    server.behaviour["always"] = choice(text="00000")
    assert against(server, "--resume").code == 0
    assert against(server).code == 1


def test_the_key_is_sent_and_never_stored_even_if_the_server_repeats_it(against, stub, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-do-not-store")
    server = stub(always=400)
    result = against(server)
    assert server.keys == {"Bearer sk-do-not-store"} and "Bearer ***" in result.err
    assert "do-not-store" not in result.out + "".join(path.read_text() for path in Path("run").iterdir())


def test_a_server_that_is_down_is_invalid(against, stub):
    server = stub()
    server.close()
    result = against(server)
    assert result.code == 3 and "ConnectError" in result.err


@pytest.mark.system
def test_llama_server_passes_and_too_small_a_context_is_an_error(cli, smol, tmp_path):
    need("llama-server")
    model = gguf_file.convert(smol, tmp_path / "model.gguf")
    with serving(["llama-server", "--model", model, "--ctx-size", 1536, "--parallel", 2], tmp_path) as url:
        flags = ("passkey", "--engine", "openai", "--base-url", url)
        result = cli(*flags, "--lengths", 512, "--concurrency", 2, "--out", "run")
        assert result.code == 0, result
        assert all(len(row["output_logprobs"]) == len(row["output_ids"]) > 0 for row in rows("run"))
        assert cli(*flags).refused("1024", "768")
        overstated = cli(*flags, "--engine-arg", "max_length=8192", "--json")
        assert (overstated.code, overstated.json["tasks"]["passkey"]["n"]) == (3, 0)


@pytest.mark.system
def test_transformers_serve_passes_by_text_and_by_chat(cli, smol, tmp_path):
    with serving([BIN / "transformers", "serve", SMOL, "--device", "cpu", "--dtype", "float32"], tmp_path) as url:
        flags = ("passkey", "--engine", "openai", "--base-url", url, "--lengths", 512, "--depth-steps", 3)
        result = cli(*flags, "--out", "run")
        assert result.code == 0, result
        assert manifest("run")["identity"]["engine_version"].startswith("transformers serve")
        chat = cli(*flags, "--engine-arg", "input=chat", "--threshold", "none")
        assert chat.code == 0, chat


@pytest.mark.parametrize("owner", ["vllm", "sglang", "llamacpp", "tensorrt_llm"])
def test_a_servers_own_penalties_are_turned_off(against, stub, owner):
    assert against(server := stub(owner=owner)).code == 0
    assert {(sent["presence_penalty"], sent["frequency_penalty"]) for sent in server.requests} == {(0, 0)}


def test_trtllm_serve_is_never_asked_for_an_echo(against, stub):
    assert against(server := stub(owner="tensorrt_llm")).code == 0
    assert not any(sent.get("echo") for sent in server.probes)


def test_log_probabilities_can_be_left_unasked(against, stub):
    assert against(server := stub(logprob=-0.1), "--engine-arg", "logprobs=false").code == 0
    assert not any(sent.get("logprobs") for sent in server.probes + server.requests)


def test_lmdeploy_gets_ids_through_generate(against, stub):
    assert against(server := stub(owner="lmdeploy", takes=["text", "chat"])).code == 0
    assert "ids input" in manifest("run")["identity"]["engine_version"] and "input_ids" in server.requests[-1]
    assert all(row["output_logprobs"] == [-0.1] * len(row["output_ids"]) for row in rows("run"))


def test_a_chat_servers_log_probabilities_are_stored(against, stub, monkeypatch):
    server = stub(takes=["chat"])

    def with_logprobs(body, ids, kind, complete=server.complete):
        (choice,) = (reply := complete(body, ids, kind))["choices"]
        if body.get("logprobs") is True and body["top_logprobs"]:
            pieces = server.tokenizer.tokenize(choice["message"]["content"])
            choice["logprobs"] = {"content": [{"token": piece.replace("▁", " "), "logprob": -0.1} for piece in pieces]}
        return reply

    monkeypatch.setattr(server, "complete", with_logprobs)
    assert against(server).code == 0 and all(row["output_logprobs"] for row in rows("run"))
