"""An audit in words and tables, which the terminal and the reports share."""

from collections import Counter
from collections.abc import Collection

from benchrunner.engines.protocol import EngineSettings
from benchrunner.reports import terminal
from benchrunner.store.audit import SHORT, AuditManifest
from benchrunner.store.summary import AuditResult, Estimate, Explanation, Fidelity, Summary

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
    parts |= {str(length): part for length, part in result.by_length.items()}
    header = ["length", "tokens compared", "drift", "rounding", "top-1 % (95%)", "KL in nats (95%)", "computed"]
    return [header] + [
        [
            name,
            str(part.steps),
            terminal.figure(part.drift, ".2g"),
            f"{part.noise:.2g}",
            _estimate(part.top1, ".1f"),
            _estimate(part.kl, ".2g"),
            terminal.figure(part.tokens.computed, ","),
        ]
        for name, part in parts.items()
    ]


def note(result: AuditResult) -> str:
    lines = [f"Rounding is the drift of {result.reference} itself in {result.dtype}, or less if the engine is quieter."]
    lengths = list(result.by_length)
    if kl := next((part.kl for part in result.by_length.values() if part.kl), None):
        lines += [KL_MEANING, KL_METHODS[kl.method]]
    if result.grows_with_length:
        lines.append(f"The damage grows with length, from {lengths[0]} tokens to {lengths[-1]}.")
    return "\n".join(lines)


def results(summary: Summary, already_said: Collection[str]) -> str:
    blocks = []
    if summary.audit and summary.audit.by_length:
        blocks.append(f"{terminal.table(rows(summary.audit), left=1)}\n{note(summary.audit)}")
    return "\n" + "\n\n".join([*blocks, terminal.verdict(summary, already_said)])


def explanation(summary: Summary) -> str:
    assert summary.explanation
    cause, lines = summary.explanation, []
    if cause.where:
        lines += ["Where", *(f"  {line}" for line in cause.where)]
    for title, table in cause_tables(cause).items():
        lines += [title, terminal.table(table, left=1)]
    if cause.request:
        lines.append(f"The smallest request that shows it is in {cause.request}")
    return "\n".join(["", *lines, "", cause.sentence])


def cause_tables(cause: Explanation) -> dict[str, list[list[str]]]:
    """The tables that have any rows, by title."""
    tables = {}
    if cause.suspects:
        tables["Suspects"] = [["suspect", "at its best", "cosine", "error left"]] + [
            [suspect.kind, suspect.setting, f"{suspect.cosine:.2f}", f"{suspect.left:.0%}"]
            for suspect in cause.suspects
        ]
    if cause.tensors:
        tables["Tensors that differ most"] = [["tensor", "relative difference"]] + [
            [name, "stored in another form" if size is None else f"{size:.2g}"] for name, size in cause.tensors.items()
        ]
    return tables


def _estimate(estimate: Estimate | None, form: str) -> str:
    if estimate is None:
        return "-"
    low, high = estimate.interval
    return f"{estimate.value:{form}} ({low:{form}} to {high:{form}})"
