"""The audit's gates, on stored rows."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import benchrunner
from benchrunner.gates import limits
from benchrunner.gates.audit.audit_summary import summarize
from benchrunner.reports.terminal import headline
from benchrunner.store.audit import EXACT, Probe, Role, StoredAudit
from benchrunner.store.manifest import Limits
from tests.audits.stored import COLD, NOISE_FLOOR, TOGETHER, VOCABULARY, WARM, Rows
from tests.support import ROOT, rows, write_rows

EVERY = range(TOGETHER.stop)
ROUTED = {"reference": {"is_routed": True}}
BARE = {"logprobs": None, "top": []}


def noisy(size, where=lambda at: True):
    rng = np.random.default_rng(1)
    return lambda logits, at: logits + rng.normal(0, size, VOCABULARY) * where(at)


def test_a_pass_says_what_it_would_have_caught_and_has_no_remark():
    summary = Rows().summary
    tolerance = summary.audit.by_length[512].tolerance
    assert (summary.verdict, summary.scope, summary.limits_version) == ("pass", [], limits.VERSION)
    assert summary.reasons == [summary.gates[0].reason] and f"any drift above {tolerance:.2g}" in summary.reasons[0]
    drift = summary.audit.by_length[512].drift
    assert Rows(noise=1.1 * NOISE_FLOOR * tolerance / drift).is_judged("fail", "above the tolerance")


@pytest.mark.parametrize(("group", "name"), [(COLD, "cold"), (TOGETHER, "sent together")])
def test_a_fault_in_one_group_is_not_averaged_away(group, name):
    assert Rows(noisy(0.14, lambda at: at.probe in group)).is_judged("fail", name)


def test_certain_tokens_carry_signal_in_their_alternatives():
    def less_sure(logits, at):
        return logits - 4.5 * (logits == logits.max())

    assert Rows(top2_margin=25).is_judged("pass") and Rows(less_sure, top2_margin=25).is_judged("fail")
    assert Rows(less_sure, top2_margin=25, top=0).is_judged("inconclusive", "too few near ties")


def test_wrong_alternatives_fail():
    def others_moved(logits, at):
        others = logits != logits.max()
        logits[others] = np.roll(logits[others], 1)
        return logits

    assert Rows(others_moved).is_judged("fail")


@pytest.mark.parametrize("max_kl", [None, 1])
def test_a_greedy_engine_must_take_its_own_best_token(max_kl):
    def second_best(reply):
        other = list(reply.top[3])[1]
        return {"top": [*reply.top[:3], reply.top[3] | {other: reply.logprobs[3] + 0.05}, *reply.top[4:]]}

    assert Rows(max_kl=max_kl).edit([7], second_best).is_judged("fail", "itself finds likeliest")


@pytest.mark.parametrize("kept", [0, 2, 9])
def test_a_reply_that_is_cut_short_stops_a_pass(kept):
    audit = Rows().edit([7], lambda reply: {"ids": reply.ids[:kept]})
    assert audit.is_judged("inconclusive", f"{10 - kept} of 416 planned tokens")


def test_a_text_that_the_reference_could_not_follow_to_its_end_stops_a_pass():
    audit = Rows().edit([7], lambda reply: {"stopped": True})
    audit.audit.replays[EXACT, 7].steps = 4
    assert audit.is_judged("inconclusive", "cannot be read")


def test_a_context_that_was_cached_or_a_long_reply_that_never_came_stops_a_pass():
    assert Rows().edit([0], lambda _: {"computed_tokens": 8}).is_judged("inconclusive", "no prefill was tested")
    audit = Rows()
    audit.add(Probe(id=36, turn=36, role=Role.LONG_REPLY, length=512, context="", shared=9, tail=[], budget=20))
    assert audit.edit([36], lambda _: {"stopped": True}).is_judged("inconclusive", "late decode steps")


def test_batches_that_were_not_tested_stand_on_the_verdicts_line():
    queued = Rows().edit(TOGETHER, lambda _: {"serial": True})
    assert headline(queued.summary) == "PASS (the engine answered one request at a time, so batches are untested)"


def test_log_probabilities_that_speculation_skipped_are_missing_and_not_zero():
    def speculated(reply):
        return {"logprobs": [reply.logprobs[0]] + [0.0] * (len(reply.ids) - 1), "top": reply.top[:1]}

    assert Rows().edit(EVERY, speculated).is_judged("pass", "by its choice of tokens")
    assert Rows(noisy(0.6, lambda at: at.step > 0)).edit(EVERY, speculated).is_judged("fail")


def test_tokens_alone_catch_the_drift_that_their_pass_promises():
    reason = Rows().edit(EVERY, lambda _: BARE).summary.reasons[0]
    promised = float(reason.partition("a drift of about ")[2].split()[0])
    assert Rows(noise=1.5 * promised).edit(EVERY, lambda _: BARE).is_judged("fail")
    assert Rows().edit([7], lambda _: BARE).is_judged("invalid", "although others have")


def test_the_tolerance_follows_the_precision_that_an_engine_states():
    float16 = {"dtype": "float16", "floor_dtype": "bfloat16"}
    assert Rows(noise=NOISE_FLOOR / 8, **float16).is_judged("pass", "for float16")
    assert Rows(noise=NOISE_FLOOR / 2, **float16).is_judged("fail")
    assert Rows(noise=1e-5, dtype=EXACT).is_judged("pass") and Rows(noise=0.003, dtype=EXACT).is_judged("fail")


def test_an_engine_that_sums_in_float16_may_round_more_at_greater_lengths():
    def at_4k(sums_in_float16):
        facts = Limits(max_length=None, takes_chat=False, sums_in_float16=sums_in_float16)
        audit = Rows(noise=0.8 * NOISE_FLOOR, dtype="float16", floor_dtype="bfloat16", limits=facts)
        audit.audit.manifest.probes = [probe.changed(length=4096) for probe in audit.audit.manifest.probes]
        return audit

    assert at_4k(True).is_judged("pass") and at_4k(False).is_judged("fail")


def test_a_group_that_is_far_noisier_than_the_engines_quiet_ones_is_a_fault():
    assert Rows(noise=1e-5).is_judged("pass", "own quietest requests")
    assert Rows(noisy(0.01, lambda at: at.probe in WARM), noise=1e-5).is_judged("fail")


def spike(size=3, comes_back=False, probes=(7,)):
    return noisy(size, lambda at: at.probe in probes and at.step == 4 and (comes_back or not at.is_resent))


def test_one_outlier_fails_a_dense_model_at_once_if_it_is_twice_over_its_limit():
    assert Rows(spike(6)).is_judged("fail", "request 7")
    assert Rows(spike()).is_judged("inconclusive") and Rows(spike(comes_back=True)).resend(7).is_judged("fail")


def test_an_outlier_of_an_expert_model_is_a_fault_only_if_it_comes_back():
    assert Rows(spike(), **ROUTED).is_judged("inconclusive", "sending it again")
    assert Rows(spike(), **ROUTED).resend(7, times=2).is_judged("inconclusive")
    assert Rows(spike(), **ROUTED).resend(7).is_judged("pass", "did not come back")
    assert Rows(spike(comes_back=True), **ROUTED).resend(7).is_judged("fail", "of the same shape")


def test_outliers_that_are_too_many_or_too_large_for_routing_fail_at_once():
    assert Rows(spike(probes=WARM), **ROUTED).is_judged("fail")
    off_by_one_id = Rows(lambda logits, at: np.roll(logits, (at.probe, at.step) == (7, 4)), top2_margin=15, **ROUTED)
    assert off_by_one_id.is_judged("fail", "below the reference's best")


def test_an_outlier_like_the_references_own_is_allowed():
    audit = Rows(spike())
    rounded = audit.audit.replays["bfloat16", 30]
    rounded.asked[2] = [value - 5 for value in rounded.asked[2]]
    assert audit.is_judged("pass")


def test_a_reference_that_is_too_noisy_decides_nothing():
    audit = Rows()
    for number in EVERY:
        rounded = audit.audit.replays["bfloat16", number]
        rounded.asked = [[value - 0.9 for value in step] for step in rounded.asked]
    noisy_too = Rows(noise=0.5)
    noisy_too.audit.replays |= {key: row for key, row in audit.audit.replays.items() if key[0] == "bfloat16"}
    assert noisy_too.is_judged("inconclusive", "would hide a fault")


# --max-kl. Noise of size s in the logits has a KL of a little under s^2 / 2.


@pytest.mark.parametrize("top", [0, 5, 20])
def test_sampled_tokens_give_the_true_kl_whatever_is_reported(top):
    passed = Rows(noise=0.2, top=top, sampled=True, max_kl=0.03).summary
    kl = passed.audit.by_length[512].kl
    assert (passed.verdict, kl.method) == ("pass", "sampled") and kl.value == pytest.approx(0.018, rel=0.2)
    assert Rows(noise=0.2, top=top, sampled=True, max_kl=0.01).is_judged("fail")
    assert Rows(noise=0.2, top=top, sampled=True, max_kl=kl.value * 0.99).is_judged("inconclusive", "does not decide")


def test_a_lower_bound_can_fail_and_never_pass():
    assert Rows(noise=0.2, max_kl=0.005).is_judged("fail", "of the time")
    assert Rows(noise=0.2, max_kl=1).is_judged("inconclusive", "only a lower bound")


def test_a_server_that_does_not_really_sample_cannot_pass():
    audit = Rows(noise=0.2, max_kl=1)
    audit.audit.manifest.probes = [probe.changed(sampled=True) for probe in audit.audit.manifest.probes]
    assert audit.is_judged("inconclusive", "did not sample")


def test_a_cold_request_counts_although_its_warm_repeat_is_right():
    audit = Rows(noisy(1.4, lambda at: at.probe == 0), sampled=True, max_kl=0.01)
    assert audit.edit([4], lambda _: {"probe_sha256": "0"}).is_judged("fail")


def test_one_spike_in_a_short_request_does_not_fail_a_kl_limit():
    assert Rows(spike(2), sampled=True, max_kl=0.05).is_judged("pass", "of the time")


def test_a_format_1_audit_opens_whole_and_its_old_pass_is_judged_again(cli):
    shutil.copytree(ROOT / "tests/fixtures/audit-1", "audit-1")
    assert summarize(StoredAudit.read(Path("audit-1"))).verdict == "pass"
    assert "one request at a time" in headline(benchrunner.load("audit-1")) and cli("report", "audit-1").code == 0
    replays = Path("audit-1/replays.jsonl")
    write_rows(replays, [row | {"steps": 3} for row in rows(replays)])
    assert benchrunner.load("audit-1").verdict == "inconclusive"


def test_a_resent_request_that_ends_before_the_outliers_step_excuses_nothing():
    audit = Rows(spike(), **ROUTED).resend(7).edit([TOGETHER.stop], lambda reply: {"ids": reply.ids[:2]})
    assert audit.summary.verdict == "inconclusive"


def test_many_outliers_are_no_pass_although_none_comes_back():
    audit = Rows(spike(probes=WARM[:6]), **ROUTED)
    for number in WARM[:6]:
        audit.resend(number)
    assert audit.summary.verdict in ("inconclusive", "fail")


def test_a_best_token_that_the_engine_leaves_out_fails():
    def without_the_best(logits, at):
        return logits - 50 * (logits == logits.max()) * (at.probe in WARM)

    assert Rows(without_the_best).is_judged("fail")
