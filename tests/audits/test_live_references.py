"""Audits that have no weights: against the engine itself, and against a trusted server."""

import shutil
from pathlib import Path

import pytest

import benchrunner
from benchrunner.audits.probes import short_prompts
from benchrunner.errors import UsageError
from tests import gguf_file
from tests.audits.test_servers import bytes_model, gguf_model  # noqa: F401 (fixtures)
from tests.paged import models
from tests.paged.bugs import FAULTS
from tests.paged.server import PagedServer, Sizes
from tests.plain_server import PlainServer
from tests.servers import serving
from tests.support import need, slow

SIZES, THRESHOLD = Sizes(block=16, chunk=128, cache=2048, host=4096), 200
ONLY_CONSISTENCY = "against itself, which shows consistency and cannot see a wrong config or wrong weights"


@pytest.fixture(autouse=True)
def few_requests(monkeypatch):
    monkeypatch.setattr(short_prompts, "PERIOD", 16)


@pytest.fixture
def weightless(tmp_path):
    """Makes servers of one model, and then deletes its weights."""

    def servers(*faults, dtype="float32", kind="dense"):
        folder = models.save(tmp_path / "model", FAULTS[faults[0]].kind if faults[0] else kind, THRESHOLD)
        made = [PagedServer(folder, fault, sizes=SIZES, dtype=dtype) for fault in faults]
        (folder / "model.safetensors").unlink()
        return made

    return servers


def audit(pointing, against="itself", **flags):
    return benchrunner.audit(**pointing | {"lengths": [300], "out": "run", "against": against} | flags)


def test_without_weights_the_error_offers_the_other_references_before_any_probe(weightless):
    (server,) = weightless(None)
    with server.serving() as pointing, pytest.raises(UsageError, match=r"no complete set of weights.*--against itself"):
        audit(pointing, "model")
    assert not Path("run/replies.jsonl").exists()


def test_a_sound_server_in_bfloat16_is_consistent_and_its_pass_says_no_more(weightless, cli):
    (server,) = weightless(None, dtype="bfloat16")
    with server.serving() as pointing:
        result = audit(pointing, quick=True)
    assert (result.verdict, result.scope[0]) == ("pass", ONLY_CONSISTENCY), result.reasons
    again = cli("audit", "run")  # from its stored replays
    assert again.code == 0 and f"Verdict: PASS ({ONLY_CONSISTENCY}" in again.out
    assert cli("audit", "run", "--fresh").refused("--base-url")


@pytest.mark.system
def test_a_reply_across_longropes_switch_is_read_as_it_was_decoded(weightless):
    (server,) = weightless(None, kind="longrope")
    with server.serving() as pointing:
        result = audit(pointing, fill=0)
    assert result.verdict == "pass", result.reasons


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("partial_block_not_copied", "prefix_cache"),
        slow("padded_row_state", "concurrency"),
    ],
)
def test_itself_catches_faults_of_caches_and_batches(weightless, fault, kind):
    (server,) = weightless(fault)
    with server.serving() as pointing:
        assert audit(pointing, fill=0).verdict == "fail"
        if kind == "concurrency":
            assert benchrunner.explain("run", base_url=pointing["base_url"]).explanation.reproducer
    assert benchrunner.explain("run").cause.kind == kind


def test_a_trusted_server_shows_a_fault_of_prefill_and_gets_only_its_own_key(weightless, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-of-the-candidate")
    monkeypatch.setenv("REFERENCE_API_KEY", "key-of-the-trusted")
    candidate, trusted = weightless("window_ignored", None)
    with candidate.serving() as pointing, trusted.serving() as other:
        assert audit(pointing, other["base_url"], quick=True, lengths=[400]).verdict == "fail"
        assert (candidate.keys, trusted.keys) == ({"Bearer key-of-the-candidate"}, {"Bearer key-of-the-trusted"})
        Path("run/replays.jsonl").unlink()
        with pytest.raises(UsageError, match="Give it again: --against"):  # a folder cannot say where a key goes
            benchrunner.audit("run")
        with_password = other["base_url"].replace("//", "//me:password-in-a-url@")
        assert benchrunner.audit("run", against=with_password).verdict == "fail"
    stored = "".join(path.read_text() for path in Path("run").rglob("*") if path.is_file())
    assert "key-of-the" not in stored and "password-in" not in stored


def test_the_candidate_under_another_address_is_refused(weightless):
    (server,) = weightless(None)
    with server.serving() as pointing, server.another_address() as alias:
        for url in (pointing["base_url"].replace("127.0.0.1", "localhost"), alias):
            with pytest.raises(UsageError, match="is the candidate itself"):
                audit(pointing, url)


@pytest.mark.system
def test_single_steps_serve_where_there_are_no_prompt_logprobs(tiny_model):
    with PlainServer(tiny_model).serving() as pointing:
        result = audit(pointing)
    assert result.verdict == "pass" and any(" steps" in line for line in result.scope), result.reasons
    late = PlainServer(tiny_model, fault=lambda logits, at: logits * (1.3 if at.step > 3 else 1))
    with late.serving() as pointing:
        assert audit(pointing, quick=True, out="late", dtype="float32").verdict == "fail"
        # This fault raises the control too, so without the dtype it cannot be told from rounding.
        assert audit(pointing, quick=True, out="unstated").verdict == "inconclusive"


@pytest.mark.system
def test_an_outlier_is_not_excused_by_resends_that_skip_its_step(tiny_model):
    def wrong(logits, at):
        unlikely = logits.topk(4).indices[-1]
        return logits.index_fill(0, unlikely, logits.max() + 6) if (at.prompt, at.step) == (256, 3) else logits

    with PlainServer(tiny_model, "bfloat16", fault=wrong).serving() as pointing:
        result = audit(pointing, lengths=[600], fill=0)
    assert result.verdict == "fail" and "of the same shape" in " ".join(result.reasons), result.reasons


def test_a_fault_in_every_request_does_not_widen_its_own_tolerance(tiny_model):
    scaled = PlainServer(tiny_model, fault=lambda logits, at: logits * 1.05)
    with scaled.serving() as pointing, PlainServer(tiny_model).serving() as other:
        assert audit(pointing, other["base_url"], quick=True).verdict in ("inconclusive", "fail")
        assert audit(pointing, other["base_url"], quick=True, dtype="float32", out="stated").verdict == "fail"


def test_a_trusted_server_is_asked_again_and_a_refusal_loses_no_replay(tiny_model, monkeypatch):
    trusted, grid = PlainServer(tiny_model), {"lengths": [200], "depth_steps": 4, "samples": 1, "threshold": None}
    benchrunner.run("passkey", model=tiny_model, dtype="float32", out="run", **grid)
    assert benchrunner.audit("run").verdict == "pass"
    replays = Path("run/audit/replays.jsonl").read_text()
    with pytest.raises(UsageError, match="--engine transformers"):
        benchrunner.audit("run/audit", against="itself")
    with trusted.serving() as other:
        assert benchrunner.audit("run", against=other["base_url"]).verdict == "pass"
        trusted.fault = lambda logits, at: logits * 1.5
        assert benchrunner.audit("run", against=other["base_url"]).verdict == "fail"
        monkeypatch.setenv("OPENAI_BASE_URL", other["base_url"])
        with pytest.raises(UsageError, match="is the candidate itself"):
            audit({"engine": "openai", "model": tiny_model}, other["base_url"], out="same")
    assert Path("run/audit/replays.jsonl").read_text().startswith(replays)


def test_a_server_that_cannot_read_afresh_or_gives_only_text_is_no_reference(tiny_model):
    for options, words in (({"owner": "other"}, "no way to bypass"), ({"gives": "text"}, "no log-probabilities")):
        with PlainServer(tiny_model, **options).serving() as pointing, pytest.raises(UsageError, match=words):
            audit(pointing)


@pytest.mark.system
def test_text_is_never_failed_for_how_it_was_split(bytes_model):  # noqa: F811
    with PlainServer(bytes_model, gives="text").serving() as pointing, PlainServer(bytes_model).serving() as other:
        assert audit(pointing, other["base_url"], quick=True).verdict in ("pass", "inconclusive")


def test_an_engine_in_the_process_is_loaded_again_without_its_cache(tiny_model, monkeypatch):
    flags = {"model": tiny_model, "engine": "scripts.audit_faults:Faulty", "quick": True, "dtype": "float32"}
    assert audit(flags | {"engine": "transformers"}).verdict == "pass"
    monkeypatch.setenv("PLANTED", "the last cached block is lost on a cache hit")
    assert audit(flags, out="faulty").verdict == "fail"


def test_bad_values_are_named(cli, tiny_model):
    assert cli("audit", "--against", "localhost:8001").refused("http://")
    assert cli("audit", "--model", tiny_model, "--against", "Itself", "--max-kl", 0.1).refused("--max-kl needs")


@pytest.mark.system
def test_llama_cpp_is_held_to_itself_and_to_another_build(gguf_model, tmp_path):  # noqa: F811
    need("llama-server")
    command = ["llama-server", "-m", gguf_file.convert(gguf_model, tmp_path / "model.gguf"), "-t", 1]
    model = shutil.copytree(gguf_model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    with serving(command, tmp_path) as url, serving([*command, "--rope-freq-base", 5000], tmp_path) as faulty:
        sound = {"engine": "openai", "base_url": url, "model": model, "quick": True}
        result = audit(sound)
        assert result.verdict == "pass", result.reasons
        assert audit(sound | {"base_url": faulty}, url, out="faulty").verdict == "fail"
        with serving([*command, "-ub", 64, "-fa", "off"], tmp_path) as other:
            result = audit(sound, other, out="other")
            assert result.verdict == "pass", result.reasons
