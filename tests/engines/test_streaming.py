"""A model that is streamed from disk computes what the resident one does."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from benchrunner.engines.builtin import teacher_forcing
from benchrunner.engines.builtin.engine import TransformersEngine
from benchrunner.engines.builtin.faults import InjectedFault
from benchrunner.engines.builtin.streaming import planning, spans, tape
from benchrunner.engines.builtin.streaming.sweep import Program, Stream
from benchrunner.engines.builtin.teacher_forcing import Continuation
from benchrunner.errors import UsageError
from benchrunner.runtime.mpi.launchers import Launcher
from benchrunner.runtime.mpi.world import World
from benchrunner.settings.engine import EngineSettings
from tests import zoo
from tests.support import slow

QUICK = ("llama", "gemma4", "qwen3_moe+fp8", "gpt_oss+mxfp4")
LONGEST = 330
RNG = random.Random(0)
CONTEXT = RNG.choices(range(20, 400), k=300)
REPLIES = [
    Continuation(shared, RNG.choices(range(20, 400), k=tail), [RNG.sample(range(20, 400), 3) for _ in range(steps)])
    for shared, tail, steps in ((300, 4, 6), (250, 0, 9), (130, 20, 3), (1, 0, 4))
]


def group():
    return World(Launcher("none", 1)).group(0, lambda: None)


def settings_of(folder, dtype="float32"):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return EngineSettings(model=str(folder), dtype=dtype, device=device, dequantize=True)


def replay(fault, engine):
    scores = teacher_forcing.replay(engine, CONTEXT, REPLIES, fault)
    return np.array([value for scored in scores for step in scored.asked for value in step])


def resident(folder, dtype="float32", fault=None):
    engine = TransformersEngine(settings_of(folder, dtype))
    engine.load(group())
    return replay(fault, engine)


def streamed(folder, *programs):
    stream = Stream(settings_of(folder), "weights", 1 << 30, LONGEST, folder / "states")
    results = stream.run(programs, group())
    return [results[index][-1] for index in range(len(programs))]


@pytest.fixture
def finest(monkeypatch):
    """One layer in each span, its experts in three parts, and chunks that split the context."""

    def spans_of(sizes, start, chunk, usable):
        for number in range(start, len(sizes.layers)):
            layer, parts = sizes.modules[number], ()
            if name := planning.experts_of(layer):
                count = len(next(layer.get_submodule(name).parameters()))
                parts = (range(1), range(1, count - 1), range(count - 1, count))
            yield planning.Span(range(number, number + 1), parts, 0, 0, 0)

    monkeypatch.setattr(planning.Sizes, "spans", spans_of)
    monkeypatch.setattr(planning, "PREFILL_CHUNK", {"cpu": 128, "cuda": 128})


@pytest.mark.parametrize("name", [n if n in QUICK else slow(n) for n in zoo.NAMES])
def test_streamed_and_resident_replays_agree(tmp_path, finest, name):
    folder = zoo.build(name, tmp_path)
    exact, rounded = streamed(folder, Program(partial(replay, None)), Program(partial(replay, None), "bfloat16"))
    assert np.abs(exact - resident(folder)).max() < 1e-4
    if name in QUICK:  # a noise floor is one draw of rounding, so only its size can agree
        ratio = np.median(np.abs(rounded - exact)) / np.median(np.abs(resident(folder, "bfloat16") - exact))
        assert 0.5 < ratio < 2


@pytest.mark.parametrize("name", ["llama", "qwen3_moe+fp8"])
def test_faults_are_injected_as_into_a_resident_model(tmp_path, finest, name):
    folder = zoo.build(name, tmp_path)
    faults = [InjectedFault(rope_scale=2), InjectedFault(window=40), InjectedFault(decode_shift=1)]
    found = streamed(folder, *(Program(partial(replay, fault), fault=fault) for fault in faults))
    sound = resident(folder)
    for fault, values in zip(faults, found, strict=True):
        assert np.abs(values - resident(folder, fault=fault)).max() < 1e-4 < 0.01 < np.abs(values - sound).max()


def test_it_resumes_at_the_last_finished_layer_and_only_for_the_same_work(tmp_path, finest, monkeypatch):
    folder, load, loaded = zoo.build("llama", tmp_path, num_hidden_layers=4), spans.load, []

    def dying(*args):
        loaded.append(args[1].__self__.span.start)
        if loaded == [0, 1, 2]:
            raise KeyboardInterrupt
        return load(*args)

    monkeypatch.setattr(spans, "load", dying)
    program = Program(partial(replay, None))
    with pytest.raises(KeyboardInterrupt):
        streamed(folder, program)
    streamed(folder, replace(program, dtype="bfloat16"))
    (values,) = streamed(folder, program)
    assert loaded == [0, 1, 2, 0, 1, 2, 3, 2, 3]
    assert np.abs(values - resident(folder)).max() < 1e-4


def test_a_plan_keeps_within_its_memory_or_names_what_it_needs(tmp_path):
    config = {"hidden_size": 1024, "moe_intermediate_size": 1024, "num_experts": 64, "num_hidden_layers": 6}
    zoo.build("qwen3_moe", tmp_path)
    settings = replace(settings_of(tmp_path), config=config)
    plans = [planning.plan(settings, mib << 20, 1024) for mib in (200, 8000)]
    for plan, mib in zip(plans, (200, 8000), strict=True):
        assert [layer for span in plan.spans for layer in span.layers] == list(range(6))
        assert max(span.total for span in plan.spans) < mib << 20
    assert [expert for part in plans[0].spans[0].expert_parts for expert in part] == list(range(64))
    assert len(plans[1].spans) < 6 and not plans[1].spans[0].expert_parts
    with pytest.raises(UsageError, match=r"needs 0\.0\d+ GiB .* --reference-memory"):
        planning.plan(settings, 1 << 20, 1024)


def test_a_tape_keeps_nests_of_tensors(tmp_path):
    state = torch.arange(6).reshape(2, 3).bfloat16()
    with tape.opened(tmp_path / "tape", "w", state.device) as out:
        out.write(((state.T, None), {"shared": {3: (state, state)}}))
        out.write(state[:0])
    with tape.opened(tmp_path / "tape", "r", state.device) as read:
        ((turned, nothing), shared), empty = read
    assert turned.equal(state.T) and nothing is None and shared["shared"][3][1].equal(state) and not len(empty)
