"""How often the audit's gates are wrong, on simulated noise with heavier tails than their limits assume."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from benchrunner.gates import limits
from benchrunner.gates.audit import live_floor
from benchrunner.gates.audit.fidelity import Replayed
from benchrunner.gates.audit.noise_floor import NoiseFloor
from benchrunner.gates.audit.same_gate import outliers, same_gate
from benchrunner.gates.logprobs.token_diff import TokenDiff, kl_estimates, kl_lower_bound
from benchrunner.settings.audit import ReplaySettings
from benchrunner.store.audit import Probe, Reply, Role
from tests.audits.stored import MANIFEST
from tests.support import AT_LENGTH, slow

# The steps of each request of a default audit, by length.
SHAPES = {0: [256, *[6] * 14, *[12] * 4, *[2] * 256], 1024: [24] * 4 + [10] * 28, 8192: [24] * 4 + [10] * 112}
SPIKE_RATES = (1e-4, 3e-4, 1e-3, 1e-2)


def request(rng, number, steps, factor, spike_rate, repeats=None):
    """Tokens differ in sensitivity. The two sides have independent noise, and independent spikes of 2 to 8 nats."""
    scale = 0.055 * rng.lognormal(0, 0.6, steps) * rng.lognormal(0, 0.2)
    floors, drifts = scale * np.abs(rng.normal(size=(2, steps))) * [[1], [factor]]
    spikes = rng.uniform(2, 8, (2, steps)) * (rng.random((2, steps)) < spike_rate)
    pairs = enumerate(zip((floors + spikes[0]).tolist(), (drifts + spikes[1]).tolist(), strict=True))
    rows = [
        TokenDiff(step, step, 1, (-1, -2), (-1, -2), drift=drift, floor=floor, situation=hash((number, step)))
        for step, (floor, drift) in pairs
    ]
    kind = {"role": Role.QUOTE, "warm": number % 3 > 0, "together": number % 3 == 2, "repeats": repeats}
    probe = Probe(id=number, turn=number, length=0, context="", shared=100, tail=[], budget=steps, **kind)
    return Replayed(probe, Reply(id=number, probe_sha256="", ids=[], stopped=False, logprobs=None), rows)


def verdict(rng, factor, spike_rate):
    """The verdict of a whole audit, which sends its suspects again."""
    lengths = {
        length: [request(rng, number, steps, factor, spike_rate) for number, steps in enumerate(shape)]
        for length, shape in SHAPES.items()
    }
    floors = NoiseFloor.of_lengths(lengths, is_routed=spike_rate > 0)
    return judged(lengths, floors, lambda probe: request(rng, 0, probe.budget, factor, spike_rate, probe.id))


def live_verdict(rng, factor, on_hits, spike_rate):
    """Both sides round, and both have spikes. `on_hits` multiplies the drift of the requests that hit the cache."""

    def sent(number, steps, repeats=None):
        noise = 2**0.5 * factor * (on_hits if number % 3 == 1 else 1)
        return request(rng, number, steps, noise, 2 * spike_rate, repeats)

    reference = {"precision": None, "sums_in_float16": False, "is_quantized": False, "is_routed": spike_rate > 0}
    manifest = MANIFEST.changed(dtype="bfloat16", replay=ReplaySettings(against="itself"), reference=reference)
    lengths = {length: [sent(*each) for each in enumerate(shape)] for length, shape in SHAPES.items()}
    floors = live_floor.of_lengths(lengths, manifest)
    lengths = {length: [live_floor.with_floor(each, floors[length]) for each in lengths[length]] for length in lengths}
    return judged(lengths, floors, lambda probe: sent(probe.id, probe.budget, probe.id))


def judged(lengths, floors, send_again):
    verdicts = set()
    for length, requests in lengths.items():
        resent = [
            send_again(outlier.request.probe)
            for outlier in outliers(floors[length], requests, ())
            for _ in range(limits.RESENDS)
        ]
        verdicts.add(same_gate("", requests, floors[length], "bfloat16", resent).verdict)
        if "fail" in verdicts:
            return "fail"
    return "pass" if verdicts == {"pass"} else "inconclusive"


@pytest.mark.parametrize("rounds", [12, slow(1000 if AT_LENGTH else 100)])
@pytest.mark.parametrize(
    ("factor", "spike_rates", "due"), [(1, SPIKE_RATES, "pass"), (3, SPIKE_RATES, "fail"), (1.25, (0,), "pass")]
)
def test_a_sound_engine_passes_and_three_times_the_noise_fails(factor, spike_rates, due, rounds):
    rng = np.random.default_rng(0)
    verdicts = Counter(verdict(rng, factor, spike_rates[number % len(spike_rates)]) for number in range(rounds))
    print(factor, verdicts)
    assert verdicts[due] >= 0.99 * rounds


@pytest.mark.parametrize(
    ("factor", "on_hits", "spike_rates", "due"),
    [
        (1, 1, (0, 1e-4, 3e-4), "pass"),
        (0.1, 10, (0,), "pass"),
        (1, 4, (0,), "fail"),
        (1, 7, (1e-4, 3e-4), "fail"),
        (12, 1, (0,), "fail"),
    ],
)
def test_a_running_engine_as_the_reference(factor, on_hits, spike_rates, due):
    rounds = {"pass": 300, "fail": 100}[due] if AT_LENGTH else 4
    rng = np.random.default_rng(0)
    verdicts = Counter(live_verdict(rng, factor, on_hits, spike_rates[n % len(spike_rates)]) for n in range(rounds))
    print(factor, on_hits, verdicts)
    assert verdicts[due] >= 0.99 * rounds


@given(st.integers(0, 2**32), st.integers(0, 50))
def test_the_bound_is_below_the_kl_and_the_estimate_has_it_as_its_mean(seed, listed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 1.5, 50)
    reference, engine = log_softmax(logits), log_softmax(logits + rng.normal(0, 0.3, 50))
    exact, top = np.exp(reference) @ (reference - engine), np.argsort(-engine)[:listed].tolist()
    assert kl_lower_bound(reference[top], engine[top]) <= exact + 1e-4
    orders = [[token, *(other for other in top if other != token)] for token in range(50)]
    estimates = [kl_estimates(reference[order], engine[order], order[0] in top)[0] for order in orders]
    assert np.exp(engine) @ estimates == pytest.approx(exact, abs=1e-5)
