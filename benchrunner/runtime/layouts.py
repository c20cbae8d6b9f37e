"""Fitting the parallelism that was asked for to the engine and to the ranks that were started."""

from dataclasses import replace

from benchrunner.engines import registry
from benchrunner.engines.protocol import EngineSettings, Launch
from benchrunner.errors import UsageError
from benchrunner.settings.engine import Parallelism
from benchrunner.types import Layout


def resolve(settings: EngineSettings, asked: Parallelism, ranks: int | None) -> Layout:
    """The layout on `ranks` ranks or, without them, on as many as one replica needs."""
    if asked == Parallelism() and ranks and ranks > 1:
        choose = getattr(registry.create(settings), "default_parallelism", None)
        if choose:
            asked = choose(ranks) or asked
    launch, asked = _consult(settings, asked, ranks or 1)
    name = settings.name
    if launch == Launch.SERVER:
        if asked.tp not in (None, 1):
            raise UsageError("A server's parallelism is set where the server is started. Leave out --tp.")
        return Layout(ranks or 1, dp=ranks or 1)
    if launch in (Launch.ONE_PROCESS, Launch.LLM_API):
        if ranks and ranks > 1:
            tp = asked.tp or max(ranks // (asked.pp * asked.cp), 1)
            cure = f"Use `benchrunner ... --tp {tp}` with no launcher"
            if launch == Launch.LLM_API:
                cure += f", or `mpirun -n {ranks} trtllm-llmapi-launch benchrunner ...`"
            raise UsageError(f"The {name} engine starts its own workers. {cure}.")
        return Layout(1, asked.tp or 1, asked.pp, asked.cp)
    return _over_ranks(name, asked, ranks or (asked.tp or 1) * asked.pp * asked.cp, launch)


def check_job(settings: EngineSettings, asked: Parallelism, ranks: int, nodes: int) -> Launch:
    """How a batch job with this many GPUs must start the engine. Raises if it could not."""
    try:
        launch, asked = _consult(settings, asked, ranks)
    except UsageError as error:
        if ":" not in settings.name or not isinstance(error.__cause__, ImportError):
            raise
        launch = Launch.ALL_RANKS  # an in-house engine that only the job's container has
    if launch == Launch.ONE_PROCESS and nodes > 1:
        raise UsageError(f"The {settings.name} engine runs in one process, on one node. Use --nodes 1.")
    if launch not in (Launch.ONE_PROCESS, Launch.SERVER) and (ranks > 1 or launch != Launch.LLM_API):
        try:
            _over_ranks(settings.name, asked, ranks, launch)
        except UsageError as error:
            raise UsageError(f"{str(error).partition(' Use ')[0]} Change --nodes and --gpus-per-node.") from None
    return launch


def _consult(settings: EngineSettings, asked: Parallelism, ranks: int) -> tuple[Launch, Parallelism]:
    engine = registry.create(replace(settings, layout=Layout(ranks, asked.tp or 1, asked.pp, asked.cp)))
    built: Layout | None = getattr(engine, "built_for", None)
    if built is None:
        return engine.launch, asked
    if asked.tp not in (None, built.tp) or asked.pp not in (1, built.pp) or asked.cp not in (1, built.cp):
        shape = f"TP {built.tp} x PP {built.pp} x CP {built.cp}"
        raise UsageError(f"This engine runs as {shape}. Leave out --tp, --pp and --cp.")
    return engine.launch, Parallelism(built.tp, built.pp, built.cp)


def _over_ranks(name: str, asked: Parallelism, ranks: int, launch: Launch) -> Layout:
    tp = asked.tp or max(ranks // (asked.pp * asked.cp), 1)
    width = tp * asked.pp * asked.cp
    shape = f"TP {tp}" + (f" x PP {asked.pp} x CP {asked.cp}" if width > tp else "")
    cure = f"and {ranks} {'was' if ranks == 1 else 'were'} started. Use `mpirun -n {width} benchrunner ...`."
    if launch != Launch.ALL_RANKS and ranks != width:
        raise UsageError(f"The {name} engine takes every rank and forms no replicas. {shape} needs {width}, {cure}")
    if ranks % width:
        raise UsageError(f"{shape} needs a multiple of {width} ranks, {cure}")
    return Layout(ranks, tp, asked.pp, asked.cp, ranks // width)
