"""What the general runner's sequences share: a batch, a context, and the start of the prompt before."""

import random
from dataclasses import replace

import pytest

from benchrunner.engines.builtin.branches import MOST_SNAPSHOTS
from benchrunner.engines.builtin.pool import Pool
from benchrunner.types import Request
from tests import tiny, zoo
from tests.engines.test_builtin import LONG, SHORT, load
from tests.support import rows

# Experts, latents, recurrent states, windows with sinks, and layers that read another's keys.
KINDS = ["qwen3_moe", "deepseek_v3", "qwen3_next", "gpt_oss", "gemma4"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: tiny.save_tokenizer(zoo.build(name, tmp_path_factory.mktemp(name))) for name in KINDS}


@pytest.mark.parametrize("name", KINDS)
def test_batches_of_prompts_that_branch_anywhere_give_plain_generates_tokens(models, name):
    rng, engine, prompts = random.Random(name), load(models[name]), [LONG]
    for _ in range(8):
        start = rng.choice(prompts)
        prompts.append(start[: rng.randrange(len(start) + 1)] + rng.sample(SHORT, rng.randrange(2, 30)))
    hints = (None, (), tuple(sorted(rng.sample(range(1, 100), 20))))
    requests = [Request(ids, rng.randrange(1, 7), forks=rng.choice(hints)) for ids in prompts]
    done = [reply for batch in (slice(4), slice(4, 5), slice(5, 9)) for reply in engine.generate(requests[batch])]
    assert engine.runner.batches and not any(reply.serial for reply in done)
    for request, reply, (ids, logprobs) in zip(
        requests, done, tiny.plain_generate(models[name], prompts, 6), strict=True
    ):
        assert list(reply.ids) == ids[: request.max_new_tokens]
        assert reply.logprobs == pytest.approx(logprobs[: request.max_new_tokens], abs=2e-4)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next"])
def test_questions_hold_one_copy_of_their_context_and_decode_in_one_pass(models, name):
    engine, context, passes = load(models[name], chunk=512), LONG * 10, []
    engine.runner.model.lm_head.register_forward_hook(lambda module, args, output: passes.append(len(output)))
    done = engine.generate([Request([*context, 7 + n, 8, 9], 2, forks=(1000,)) for n in range(6)])
    assert [reply.computed_tokens for reply in done] == [1003] + [3] * 5
    assert engine.runner.pool.used == 1000 + 6 * 4 and passes == [6, 6]


def test_prefill_stops_at_the_last_layers_keys(models):
    engine, seen = load(models["qwen3_moe"]), []
    for layer in engine.runner.model.model.layers:
        layer.mlp.register_forward_hook(lambda module, args, output: seen.append(output.shape[1]))
    engine.generate([Request(SHORT, 1)])
    assert seen == [16, 16, 4, 1, 1]


def test_a_hybrid_is_copied_only_where_later_prompts_branch(models):
    engine = load(models["qwen3_next"])
    first = Request(LONG, 1, forks=(23, 61))
    engine.generate([first])
    assert sorted(engine.runner.history.snapshots) == [23, 61]
    later = [Request(LONG[:61] + SHORT, 1, forks=(23,)), Request(LONG[:23] + SHORT, 1, forks=())]
    assert [engine.generate([request])[0].computed_tokens for request in later] == [37, 37]
    assert not engine.runner.history.snapshots
    engine.generate([replace(first, forks=tuple(range(1, 99)))])
    assert len(engine.runner.history.snapshots) == MOST_SNAPSHOTS
    for size in range(100, 130):  # each prompt adds a fork, and all of them are needed later
        engine.generate([Request((LONG + SHORT)[: size + 2], 1, forks=tuple(range(1, size + 1)))])
        assert len(engine.runner.history.snapshots) == MOST_SNAPSHOTS


def test_a_run_tells_a_hybrid_where_its_prompts_branch(cli, models):
    flags = ("passkey", "--lengths", "2k", "--depths", "30,60,90", "--samples", 1, "--dtype", "float32")
    for name in ("qwen3_moe", "qwen3_next"):
        cli(*flags, "--model", models[name], "--out", name)
    exact, hybrid = ([row["computed_tokens"] for row in rows(name)] for name in ("qwen3_moe", "qwen3_next"))
    assert sum(exact) < 0.75 * 3 * 2048
    assert all(0 <= more - least <= 160 for least, more in zip(exact, hybrid, strict=True))


def test_a_model_that_computes_with_its_caches_length_decodes_alone(tmp_path):
    """Llama 4 scales its queries by it, but only at lengths that no trial reaches."""
    engine = load(zoo.build("llama4", tmp_path))
    assert not engine.runner.batches
    assert all(reply.serial for reply in engine.generate([Request(LONG, 1), Request(SHORT, 1)]))


def test_a_batch_whose_sequences_see_each_other_is_not_used(models, monkeypatch):
    monkeypatch.setattr(Pool, "store", lambda pool, name, new, store=Pool.store: store(pool, name, new.flip(0)))
    runner = load(models["qwen3_moe"]).runner
    assert runner.reuses and not runner.batches
