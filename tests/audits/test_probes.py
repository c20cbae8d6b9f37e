"""What an audit plans to send, for engines of many shapes."""

import random
from itertools import groupby

import pytest

import benchrunner
from benchrunner.audits import texts
from benchrunner.audits.probes import schedule
from benchrunner.audits.probes.planner import Planner
from benchrunner.engines.openai.turns import Turns
from benchrunner.settings.audit import ProbeSettings
from benchrunner.store.audit import PERIOD, Abilities


def engine_of(seed):
    rng = random.Random(seed)
    length, width = rng.choice([512, 700, 1024, 2048]), rng.choice([1, 2, 8])
    return length, Abilities(
        caches=rng.random() < 0.8,
        width=width,
        widest=128 if width == 8 else width,
        room=rng.choice([None, length, 5 * length]),
        takes_chat=False,
        queues=rng.random() < 0.5,
        block=rng.choice([None, 1, 16, 48, 128, 256]),
        chunk=rng.choice([None, 96, 256]),
        thresholds={"sliding window": rng.randrange(20, length - 40)},
        most_to_fill=rng.choice([0, 8192]),
    )


@pytest.mark.parametrize("seed", range(24))
def test_a_plan_fits_its_engine_and_reaches_its_edges(tokenizers, seed):
    length, engine = engine_of(seed)
    probes = schedule.plan(Planner(tokenizers["tiny"], ProbeSettings(seed=seed), engine), [length]).probes
    assert max(probe.size + probe.budget for probe in probes) == length
    assert min(probe.size for probe in probes) == 1
    assert {probe.size % PERIOD for probe in probes} == set(range(PERIOD))
    window = engine.thresholds["sliding window"]
    assert any(probe.size < window < probe.size + probe.budget - 1 for probe in probes)
    for batch in (list(members) for _, members in groupby(probes, lambda probe: probe.turn)):
        assert len(batch) <= engine.widest
        if engine.room and not engine.queues:
            assert sum(probe.size + probe.budget for probe in batch) <= engine.room
    if engine.caches:
        block = engine.block or PERIOD
        continued = (probes[probe.continues] for probe in probes if probe.continues is not None)
        offsets = {(probe.size + probe.budget) % block for probe in continued}
        assert offsets == set(range(block)) if block <= PERIOD else {0, 1, block - 1} <= offsets


def test_the_default_model_costs_less_than_three_prefills_and_a_quick_audit_a_tenth_of_that(smol):
    whole, quick = (benchrunner.audit(model=smol, dry_run=True, quick=quick).audit for quick in (False, True))
    assert whole.computed_tokens + whole.new_tokens < 3 * 8192
    assert 10 * (quick.computed_tokens + quick.new_tokens) <= whole.computed_tokens + whole.new_tokens


@pytest.mark.parametrize("name", ["tiny", "smol"])
def test_every_prompt_for_a_chat_server_survives_its_template(tokenizers, name):
    tokenizer = tokenizers[name]
    engine = Abilities(caches=True, width=8, widest=128, room=None, takes_chat=True, takes_ids=False)
    planner = schedule.plan(Planner(tokenizer, ProbeSettings(), engine), [512])
    for probe in (probe for probe in planner.probes if not probe.edit):
        ids = planner.contexts[probe.context][: probe.shared] + probe.tail
        text = tokenizer.decode(ids[len(tokenizer.leading_ids) :], special=True)
        assert texts.splits_alike(tokenizer, ids) and Turns(tokenizer, {}).split(text)
