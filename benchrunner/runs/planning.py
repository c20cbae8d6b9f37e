"""From settings to plans: everything that can be checked before the weights load."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from benchrunner.data import tasks
from benchrunner.engines import registry
from benchrunner.engines.protocol import Engine, EngineSettings, Facts
from benchrunner.errors import UsageError
from benchrunner.prompts.builder import Builder
from benchrunner.prompts.tokenizer import Tokenizer
from benchrunner.runs import from_file, generated, layouts
from benchrunner.runs.plan import Limits, TaskPlan
from benchrunner.runs.settings import Parallelism, RunSettings
from benchrunner.types import Sampling, changed_fields


@dataclass(frozen=True)
class EnginePlan:
    engine: Engine  # not loaded: it only answers questions
    facts: Facts
    settings: EngineSettings  # with every "auto" decided, so that all ranks load the same
    tokenizer: Tokenizer


def plan_engine(
    settings: EngineSettings, parallelism: Parallelism, sampling: Sampling, ranks: int | None
) -> EnginePlan:
    launch = registry.create(settings).launch
    settings = replace(settings, layout=layouts.resolve(parallelism, ranks, settings.name, launch))
    engine = registry.create(settings)
    facts = engine.facts()
    for option in [*changed_fields(sampling), *(changed_fields(parallelism).keys() - {"tp"})]:
        if option not in facts.supports:
            raise UsageError(f"The {settings.name} engine cannot honour --{option.replace('_', '-')}.")
    settings = replace(
        settings,
        dtype=facts.dtype,
        device=facts.device,
        revision=facts.revision or settings.revision,
        batch_size=settings.batch_size or facts.batch_size,
    )
    return EnginePlan(engine, facts, settings, load_tokenizer(settings))


def load_tokenizer(settings: EngineSettings) -> Tokenizer:
    revision = None if settings.tokenizer else settings.revision
    return Tokenizer.load(settings.tokenizer or settings.model, revision, settings.trust_remote_code)


def plan_tasks(
    settings: RunSettings, tokenizer: Tokenizer, window: int | None, check: Callable[[], None]
) -> list[TaskPlan]:
    data, limits = settings.data, Limits(window, settings.data)
    if data.chat == "on" and not tokenizer.chat_template:
        raise UsageError("--chat on: this tokenizer has no chat template. Use --chat off, or another --tokenizer.")
    if data.data and data.data.is_file() and len(settings.tasks) > 1:
        raise UsageError(f"{data.data} holds one task. For several, give --data a folder of <task>.jsonl files.")
    plans = []
    for task in map(tasks.load, settings.tasks):
        check()
        chat = data.chat != "off" and bool(tokenizer.chat_template)
        builder = Builder(tokenizer, chat, data.max_new_tokens or task.max_new_tokens)
        if settings.sampling.min_new_tokens > builder.max_new_tokens:
            raise UsageError(
                f"--min-new-tokens exceeds {task.name}'s {builder.max_new_tokens}. Raise --max-new-tokens."
            )
        if data.data:
            plans.append(from_file.plan(task, builder, limits, data.data, check))
        else:
            plans.append(generated.plan(task, builder, limits, settings.smoke))
    return plans
