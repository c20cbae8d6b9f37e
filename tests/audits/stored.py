"""Audits that exist only as stored rows, made from random logits, so that the gates can be tested without a model."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from benchrunner.gates.audit.audit_summary import summarize
from benchrunner.settings.audit import ReplaySettings
from benchrunner.store.audit import EXACT, Probe, Replay, Reply, Role, StoredAudit, read_manifest
from tests.support import ROOT

VOCABULARY, NOISE_FLOOR = 200, 0.05
MANIFEST = read_manifest(ROOT / "tests/fixtures/audit-1")
COLD, WARM, TOGETHER = range(4), range(4, 24), range(24, 36)  # the ids of the probes


@dataclass(frozen=True)
class At:
    probe: int
    step: int
    is_resent: bool = False


class Rows:
    """`fault(logits, at)` changes the engine's logits. `top2_margin` is added to the reference's best token."""

    def __init__(self, fault=None, noise=NOISE_FLOOR, top=20, top2_margin=0, sampled=False, max_kl=None, **manifest):
        self.fault = fault or (lambda logits, at: logits)
        self.noise, self.top, self.top2_margin = noise, top, top2_margin
        self.rng = np.random.default_rng(0)
        replay = ReplaySettings(max_kl=max_kl, reference_model="original")
        fields = {"dtype": "bfloat16", "probes": [], "replay": replay, "reference": {"weights": "other"}} | manifest
        self.audit = StoredAudit(Path("audit"), MANIFEST.changed(**fields), {}, {})
        for number in range(TOGETHER.stop):
            kind = {"role": Role.COLD if number in COLD else Role.QUOTE, "warm": number not in COLD}
            place = {"length": 512, "context": "", "shared": 400, "tail": [], "together": number in TOGETHER}
            self.add(
                Probe(id=number, turn=number, budget=24 if number in COLD else 10, sampled=sampled, **kind, **place)
            )

    def add(self, probe):
        rng, shape = self.rng, (probe.budget, VOCABULARY)
        logits = rng.normal(0, 2, shape)
        logits[range(probe.budget), logits.argmax(1)] += self.top2_margin
        places = (
            At(probe.id if probe.repeats is None else probe.repeats, n, probe.variant > 0) for n in range(len(logits))
        )
        engine = log_softmax(list(map(self.fault, logits + rng.normal(0, self.noise, shape), places)), axis=1)
        ids = (engine + probe.sampled * rng.gumbel(size=shape)).argmax(1).tolist()
        reply = Reply(
            id=probe.id,
            probe_sha256=str(probe.id),
            ids=ids,
            stopped=False,
            logprobs=engine[range(len(ids)), ids].tolist(),
            top=[likeliest(row, self.top) for row in engine],
        )
        self.audit.manifest.probes.append(probe)
        self.audit.replies[probe.id] = reply
        for dtype, error in ((self.audit.manifest.floor, NOISE_FLOOR), (EXACT, 0)):
            rows = log_softmax(logits + rng.normal(0, error, shape), axis=1)
            asked = [
                rows[step, list(reply.reported(step, token)) or [token]].tolist() for step, token in enumerate(ids)
            ]
            best = [likeliest(row, 5) for row in rows]
            replay = Replay(id=probe.id, dtype=dtype, reply_sha256="", reference="", asked=asked, best=best)
            self.audit.replays[dtype, probe.id] = replay

    def resend(self, number, times=3):
        probes = self.audit.manifest.probes
        for variant in range(1, times + 1):
            self.add(probes[number].changed(id=len(probes), repeats=number, variant=variant))
        return self

    def edit(self, numbers, change):
        """`change(reply)` gives a reply's new fields. Its replays keep the steps and alternatives that it then has."""
        for number in numbers:
            reply = self.audit.replies[number] = self.audit.replies[number].changed(
                **change(self.audit.replies[number])
            )
            for dtype in self.audit.manifest.dtypes:
                replay = self.audit.replays[dtype, number]
                widths = [max(len(reply.reported(step, token)), 1) for step, token in enumerate(reply.ids)]
                replay.asked = [values[:width] for values, width in zip(replay.asked, widths, strict=False)]
        return self

    @property
    def summary(self):
        return summarize(self.audit)

    def is_judged(self, verdict, words=""):
        summary = self.summary
        assert summary.verdict == verdict and words in " ".join([*summary.reasons, *summary.scope]), summary.reasons
        return True


def likeliest(logprobs, count):
    return {int(token): float(logprobs[token]) for token in np.argsort(-logprobs)[:count]}
