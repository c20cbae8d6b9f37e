"""Token-weighted perplexity over non-overlapping chunks."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from benchrunner import log
from benchrunner.checks import base, texts
from benchrunner.engines.trtllm import built
from benchrunner.errors import UsageError
from benchrunner.files.text import read_text
from benchrunner.gates.logprobs.token_diff import position_range
from benchrunner.models import configs, hub
from benchrunner.references.plain import ReferenceModel
from benchrunner.reports.terminal import table
from benchrunner.runtime.session import Session
from benchrunner.settings.checks import PerplexitySettings
from benchrunner.types import Finding, Passage, Verdict

LARGEST_LOSS = 700.0  # its exponential is still a float
MOST_BELOW = 10.0  # percent by which rounding could ever improve on the same weights
CERTAINTY = 1.5  # a perplexity that no model reaches on a text that another finds hard


class Perplexity:
    def __init__(self, settings: PerplexitySettings, session: Session, reference_dtype: str) -> None:
        base.require(session, "perplexity", {"logprobs": "the log-probabilities of a prompt's tokens"})
        self.session = session
        if settings.expect_architecture and settings.expect_architecture not in (found := _architectures(session)):
            actual = ", ".join(found) or "unnamed"
            raise UsageError(f"--expect-architecture {settings.expect_architecture}: this is {actual}.")
        text = read_text(settings.text) if settings.text else texts.wikitext(settings.wikitext)
        ids = [*session.tokenizer.leading_ids, *session.tokenizer.encode(text).ids]
        # One below the window: most engines must generate a token to score a prompt.
        size = min(settings.max_length, (session.facts.max_length or settings.max_length + 1) - 1)
        chunks = [ids[start : start + size] for start in range(0, len(ids) - 1, size)]
        self.chunks = chunks[: settings.max_chunks]
        if not self.chunks or not text.strip():
            raise UsageError(f"{settings.text or settings.wikitext} has too little text to score.")
        self.settings, self.batch, self.longest = settings, session.settings.batch_size or 1, len(self.chunks[0]) + 1
        self.counts = {"tokens": len(ids), "chunks": len(self.chunks), "of_chunks": len(chunks), "max_length": size}
        self.expected: np.ndarray | None = None
        self.same_weights = False  # whether the reference ran this very checkpoint
        log.say(f"Perplexity: {len(ids):,} tokens; scoring {len(self.chunks)} of {len(chunks)} chunks of {size}")

    def consult(self, reference: ReferenceModel) -> None:
        if self.settings.reference_ppl is None:
            self.same_weights = reference.asked.model is None
            self.expected = -np.concatenate([reference.logprobs(chunk) for chunk in self.chunks])

    def run(self) -> base.Result:
        passages = [Passage(chunk) for chunk in self.chunks]
        batches = [passages[start : start + self.batch] for start in range(0, len(passages), self.batch)]
        losses = -np.concatenate(self.session.logprobs(batches))
        ours = _perplexity(losses)
        theirs = _perplexity(self.expected) if self.expected is not None else self.settings.reference_ppl or math.nan
        excess, allowed = 100 * (ours / theirs - 1), self.settings.tolerance
        reason = f"perplexity {ours:.4f} over {len(losses):,} tokens"
        reason += f" is {excess:+.3f}% from the reference's {theirs:.4f}"
        verdict = Verdict.PASS if excess <= allowed else Verdict.FAIL
        value = f"{ours:.2f}, or {excess:+.2f}% from {theirs:.2f}"
        findings = [
            Finding(verdict, f"{reason}; the limit is +{allowed:g}%", value=value, limit=f"at most +{allowed:g}%")
        ]
        if (self.same_weights and excess < -max(allowed, MOST_BELOW)) or ours < CERTAINTY < theirs / 2:
            impossible = f"{reason}, which is too good to be true: the engine sees ahead, or makes its numbers up"
            findings.append(Finding(Verdict.FAIL, impossible, value=value, limit="not far below"))
        elif excess < -allowed and self.settings.reference_ppl:
            doubt = f"{reason}. So far below it, that figure may be of another text, or the engine may see ahead"
            findings.append(Finding(Verdict.INCONCLUSIVE, doubt, value=value, limit="not far below"))
        positions = np.concatenate([np.arange(1, len(chunk)) for chunk in self.chunks])
        spans = dict.fromkeys(map(position_range, range(1, positions.max() + 1)))
        masks = {f"{span[0]}-{span[-1]}": (positions >= span.start) & (positions < span.stop) for span in spans}
        rows: list[dict[str, Any]] = [
            {"positions": name, "n": int(mask.sum()), "loss": float(losses[mask].mean())}
            | ({} if self.expected is None else {"reference_loss": float(self.expected[mask].mean())})
            for name, mask in masks.items()
        ]
        cells = [[f"{value:.4f}" if isinstance(value, float) else str(value) for value in row.values()] for row in rows]
        details = {"perplexity": ours, "reference": theirs, "scored_tokens": len(losses), **self.counts}
        text = table([[key.replace("_", " ") for key in rows[0]], *cells], left=1)
        return base.Result(findings, details | {"by_position": rows}, f"Loss by position\n{text}")


def _perplexity(losses: np.ndarray) -> float:
    return math.exp(min(losses.mean(), LARGEST_LOSS))


def _architectures(session: Session) -> list[str]:
    settings = session.settings
    if description := built.describe(Path(settings.model)):
        return [description.architecture]
    return configs.load_config(hub.locate(settings.model, settings.revision), settings).architectures or []
