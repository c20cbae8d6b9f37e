"""An audit in words and tables, which the terminal and the reports share."""

from collections import Counter

from benchrunner.engines.protocol import EngineSettings
from benchrunner.reports import terminal
from benchrunner.store.audit import SHORT, AuditManifest
from benchrunner.store.summary import AuditResult, Estimate, Fidelity, Summary

KL_MEANING = (
    "KL is how much more surprised the engine is than the reference by each of the reference's tokens, and 0 is the "
    "same model.\nTop-1 is how often both find the same token likeliest."
)
KL_METHODS = {
    "exact": "KL is over the whole vocabulary.",
    "sampled": "KL is estimated without bias, from tokens that the engine sampled.",
    "lower bound": "KL is over the tokens that the engine reports, with the rest as one, so it is a lower bound.",
}


def plan(smoke: bool, engine: EngineSettings, manifest: AuditManifest) -> str:
    counts = Counter(probe.length for probe in manifest.probes if probe.repeats is None)
    short = counts.pop(SHORT, 0)
    long = ", ".join(f"{count} at {length} tokens" for length, count in sorted(counts.items()))
    rows = [("Requests", f"{long}, and up to {short} short ones")]
    if reference := manifest.reference:
        rows.append(("Reference", f"{reference['model']}, in {' and '.join(manifest.dtypes)}"))
    return terminal.plan(smoke, engine, (), rows)


def rows(result: AuditResult) -> list[list[str]]:
    parts: dict[str, Fidelity] = {"short": result.short} if result.short else {}
    parts |= {str(length): own for length, own in result.by_length.items()}
    header = ["length", "tokens compared", "drift", "rounding", "top-1 % (95%)", "KL in nats (95%)", "computed"]
    return [header] + [
        [
            name,
            str(own.steps),
            "-" if own.drift is None else f"{own.drift:.2g}",
            f"{own.noise:.2g}",
            _estimate(own.top1, ".1f"),
            _estimate(own.kl, ".2g"),
            "-" if own.tokens.computed is None else f"{own.tokens.computed:,}",
        ]
        for name, own in parts.items()
    ]


def note(result: AuditResult) -> str:
    lines = [f"Rounding is the drift of {result.reference} itself in {result.dtype}, or less if the engine is quieter."]
    parts = list(result.by_length.items())
    if kl := next((part.kl for _, part in parts if part.kl), None):
        lines += [KL_MEANING, KL_METHODS[kl.method]]
    if result.grows_with_length:
        lines.append(f"The damage grows with length, from {parts[0][0]} tokens to {parts[-1][0]}.")
    return "\n".join(lines)


def results(summary: Summary, already_said: str | None = None) -> str:
    blocks = []
    if summary.audit and summary.audit.by_length:
        blocks.append(f"{terminal.table(rows(summary.audit), left=1)}\n{note(summary.audit)}")
    return "\n" + "\n\n".join([*blocks, terminal.verdict(summary, already_said)])


def explanation(summary: Summary) -> str:
    assert summary.explanation
    found, lines = summary.explanation, []
    if found.where:
        lines += ["Where", *(f"  {line}" for line in found.where)]
    if found.suspects:
        lines += ["Suspects", terminal.table(suspect_rows(summary), left=1)]
    if found.tensors:
        lines += ["Tensors that differ most", terminal.table(tensor_rows(summary), left=1)]
    if found.request:
        lines.append(f"The smallest request that shows it is in {found.request}")
    return "\n".join(["", *lines, "", found.sentence])


def suspect_rows(summary: Summary) -> list[list[str]]:
    found = summary.explanation.suspects if summary.explanation else []
    return [["suspect", "at its best", "cosine", "error left"]] + [
        [own.kind, own.setting, f"{own.cosine:.2f}", f"{own.left:.0%}"] for own in found
    ]


def tensor_rows(summary: Summary) -> list[list[str]]:
    found = summary.explanation.tensors if summary.explanation else {}
    return [["tensor", "relative difference"]] + [
        [name, "stored in another form" if size is None else f"{size:.2g}"] for name, size in found.items()
    ]


def _estimate(found: Estimate | None, form: str) -> str:
    return "-" if found is None else f"{found.value:{form}} ({found.interval[0]:{form}} to {found.interval[1]:{form}})"
