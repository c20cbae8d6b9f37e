from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from benchrunner.checks import settings
from benchrunner.cli import context, values
from benchrunner.cli.groups import with_groups
from benchrunner.cli.options import EngineOptions, Json, ModelOptions, StallTimeout
from benchrunner.errors import UsageError
from benchrunner.runs.crew import DEFAULT_STALL_S

app = typer.Typer(help="Does the engine compute the right numbers? Alone, it runs every check that needs no file.")


reference_flag = partial(typer.Option, rich_help_panel="Reference")


@dataclass
class Common:
    reference_model: Annotated[str | None, reference_flag(metavar="NAME|DIR", help="Default: the model.")] = None
    reference_dtype: Annotated[Literal["float32", "bfloat16", "float16"], reference_flag()] = "float32"
    reference_cache: Annotated[
        Path | None, reference_flag(metavar="FILE", help="Save its answers here, and reuse them.")
    ] = None
    stall_timeout: StallTimeout = DEFAULT_STALL_S
    as_json: Json = False

    def run(
        self, ctx: typer.Context, model: ModelOptions, engine: EngineOptions, *wanted: settings.CheckSettings
    ) -> int:
        reference = settings.ReferenceSettings(self.reference_model, self.reference_dtype, self.reference_cache)
        if ctx.obj.rehearsal:
            return ctx.obj.rehearsal(
                context.Intent(engine.settings(model), engine.parallelism(), None, wanted, reference)
            )
        from benchrunner.checks.suite import run_checks

        context.begin(self.as_json)
        ctx.obj.crew.stall_s = self.stall_timeout
        return context.finish(
            run_checks(wanted, reference, engine.settings(model), engine.parallelism(), ctx.obj.crew), self.as_json
        )


@dataclass
class ParityOptions:
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="Each line is a prompt.")] = None
    lengths: Annotated[str | None, typer.Option(help="Also one prompt of each length. Default: 1k.")] = None
    rtol: Annotated[float | None, typer.Option(min=0, help="On probabilities. The defaults depend on the dtype.")] = (
        None
    )
    atol: Annotated[float | None, typer.Option(min=0, help="On probabilities.")] = None
    logprob_max: Annotated[float | None, typer.Option(min=0, help="The error allowed in one log-probability.")] = None
    logprob_mean: Annotated[float | None, typer.Option(min=0, help="And in their mean, at any range of positions.")] = (
        None
    )

    def settings(self) -> settings.ParitySettings:
        return replace(
            settings.ParitySettings(**vars(self)), lengths=values.lengths(self.lengths) if self.lengths else None
        )


@dataclass
class GoldenOptions:
    file: Annotated[Path | None, typer.Argument(help="The file to replay.")] = None
    record: Annotated[Path | None, typer.Option(metavar="FILE", help="Write this file instead.")] = None
    sentence: Annotated[str | None, typer.Option(help="To record, in place of ours.")] = None
    distributions: Annotated[bool, typer.Option("--distributions", help="Record the whole vocabulary's too.")] = False
    atol: Annotated[float, typer.Option(min=0, help="On log-probabilities.")] = 1e-4

    def settings(self) -> settings.GoldenSettings:
        path = self.file or self.record
        if path is None or (self.file and (self.record or self.sentence or self.distributions)):
            raise UsageError("Give a golden FILE to replay, or --record FILE with what to record.")
        return settings.GoldenSettings(path, self.record is not None, self.sentence, self.distributions, self.atol)


@dataclass
class PerplexityOptions:
    wikitext: Annotated[Path | None, typer.Option(metavar="FILE", help="A copy of WikiText-2's raw test set.")] = None
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="Any text, as it is.")] = None
    max_length: Annotated[str, typer.Option(help="Tokens in a chunk; at most one below the window.")] = "1024"
    max_chunks: Annotated[int | None, typer.Option(min=1)] = None
    reference_ppl: Annotated[float | None, typer.Option(min=1, help="A constant, instead of a reference run.")] = None
    tolerance: Annotated[float, typer.Option(min=0, help="Percent above the reference that still passes.")] = 1.0
    expect_architecture: Annotated[str | None, typer.Option(help="Refuse a model that is not this one.")] = None

    def settings(self) -> settings.PerplexitySettings:
        size = values.length(str(self.max_length), "--max-length")
        if size < 2:
            raise UsageError("--max-length must be at least 2.")
        return replace(settings.PerplexitySettings(**vars(self)), max_length=size)


@dataclass
class SamplerOptions:
    draws: Annotated[int, typer.Option(min=100, max=10**7, help="For each prompt.")] = 50_000
    temperature: float = 0.8
    top_k: int = 20
    top_p: float = 0.9
    seed: int = 0

    def settings(self) -> settings.SamplerSettings:
        return settings.SamplerSettings(**vars(self))


def parity(ctx: typer.Context, own: ParityOptions, model: ModelOptions, engine: EngineOptions, common: Common) -> int:
    """Each token's probability against plain transformers, through prefill and decode."""
    return common.run(ctx, model, engine, own.settings())


def golden(ctx: typer.Context, own: GoldenOptions, model: ModelOptions, engine: EngineOptions, common: Common) -> int:
    """Record tokens, log-probabilities and continuations, or replay them."""
    return common.run(ctx, model, engine, own.settings())


def perplexity(
    ctx: typer.Context, own: PerplexityOptions, model: ModelOptions, engine: EngineOptions, common: Common
) -> int:
    """Perplexity on WikiText-2 or your own text, against plain transformers or a constant."""
    return common.run(ctx, model, engine, own.settings())


def sampler(ctx: typer.Context, own: SamplerOptions, model: ModelOptions, engine: EngineOptions, common: Common) -> int:
    """Sampled tokens against the distribution that they should have."""
    return common.run(ctx, model, engine, own.settings())


def every(ctx: typer.Context, model: ModelOptions, engine: EngineOptions, common: Common) -> int:
    """Parity, perplexity on a short built-in text, and the sampler. The word `all` may be left out."""
    from benchrunner.checks.texts import PROSE

    wanted = (settings.ParitySettings(), settings.PerplexitySettings(text=PROSE), settings.SamplerSettings())
    return common.run(ctx, model, engine, *wanted)


for command in (parity, golden, perplexity, sampler):
    app.command()(with_groups(command))
app.command("all")(with_groups(every))
