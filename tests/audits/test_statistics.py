import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from benchrunner.store.audit import Probe, Replay, Reply, Role
from benchrunner.verdicts import audit_gates, fidelity
from benchrunner.verdicts.fidelity import Replayed, Step

# The steps of each request of an audit at one length: the short prompts, and a context.
SHAPES = [[256, *[6] * 18, 12, 12, *[2] * 256], [24] * 4 + [10] * 14]


def simulated(rng, shape, factor):
    """Each step has a sensitivity of its own, which is log-normal, and two independent roundings."""
    requests = []
    for number, steps in enumerate(shape):
        scale = 0.055 * rng.lognormal(0, 0.6, steps) * rng.lognormal(0, 0.2)
        noise, drift, lead_noise, turn = scale * rng.normal(size=(4, steps))
        leads = rng.exponential(3, steps)
        short = np.where(leads < factor * turn, leads, 0)
        own = [
            Step(n, n, factor * abs(drift[n]), abs(noise[n]), short[n], leads[n], abs(lead_noise[n]), 0, 0)
            for n in range(steps)
        ]
        kind = {"role": Role.QUOTE, "warm": number % 3 > 0, "together": number % 3 == 2}
        probe = Probe(id=number, turn=number, length=0, context="", shared=100, tail=[], budget=steps, **kind)
        reply = Reply(id=number, probe_sha256=str(number), ids=[1] * steps, stopped=False, logprobs=None)
        requests.append(Replayed(probe, reply, own))
    return requests


@pytest.mark.system
@pytest.mark.parametrize(("factor", "least", "most"), [(1, 0, 0.005), (1.25, 0, 0.03), (3, 0.99, 1)])
def test_the_rate_of_alarms_for_an_engine_with_so_many_times_the_references_rounding(factor, least, most):
    rng, rounds = np.random.default_rng(0), 1000
    verdicts = (
        {audit_gates.same_gate("", simulated(rng, shape, factor), "bfloat16").verdict for shape in SHAPES}
        for _ in range(rounds)
    )
    rate = sum(own != {"pass"} for own in verdicts) / rounds
    print(factor, rate)
    assert least <= rate <= most


@given(st.integers(0, 2**32), st.integers(1, 50))
def test_the_kl_over_some_tokens_is_a_lower_bound_and_exact_over_all(seed, reported):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, 50)
    reference, other = log_softmax(logits), log_softmax(logits + rng.normal(0, 0.3, 50))
    exact, top = np.exp(reference) @ (reference - other), np.argsort(-other)[:reported]
    bound = fidelity.divergence(reference[top], other[top])
    assert bound <= exact + 1e-4 and (reported < 50 or math.isclose(bound, exact, abs_tol=1e-9))


@pytest.mark.system
def test_twenty_tokens_hold_most_of_the_exact_kl_of_a_quantized_model(smol, tokenizers):
    import random

    import torch
    from transformers import AutoModelForCausalLM

    from benchrunner.audits import texts
    from scripts.faulty_engine import rounded

    ids = torch.tensor([texts.write(tokenizers["smol"], random.Random(0), 300).ids])
    model = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32).requires_grad_(False)
    reference = model(ids).logits[0].double().log_softmax(-1)
    for name, weight in model.model.layers.named_parameters():
        if "proj" in name:
            weight.copy_(rounded(weight, 6))
    other = model(ids).logits[0].double().log_softmax(-1)
    exact, top = (reference.exp() * (reference - other)).sum(), other.topk(20).indices
    bound = sum(map(fidelity.divergence, reference.gather(1, top).tolist(), other.gather(1, top).tolist()))
    print(bound / exact)
    assert 0.5 < bound / exact <= 1


def test_an_engine_that_reports_only_an_unlikely_token_is_far_from_the_reference():
    probe = Probe(id=0, turn=0, role=Role.QUOTE, length=0, context="", shared=1, tail=[], budget=1)
    reply = Reply(id=0, probe_sha256="", ids=[7], stopped=False, logprobs=[math.log(0.05)])
    best = [{1: math.log(0.9), 7: math.log(0.05)}]
    replay = Replay(id=0, dtype="", reply_sha256="", reference="", asked=[reply.logprobs], best=best)
    greedy, sampled = (fidelity._step(0, probe, reply, replay, replay, own).kl for own in (True, False))
    assert greedy == pytest.approx(0.85 * math.log(18)) and sampled == 0
