"""The owner of the ranks and of the engine that they load. Runs, checks and sign-offs are its clients."""

import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property, partial
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

from benchrunner import log
from benchrunner.engines import registry, sources
from benchrunner.engines.group import Group
from benchrunner.engines.protocol import Facts, Loaded
from benchrunner.engines.server import Server, program_is_missing
from benchrunner.errors import RunError, UsageError
from benchrunner.files import digests, secrets
from benchrunner.models import configs
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.runtime import layouts, memory, replies
from benchrunner.runtime.mpi import launchers
from benchrunner.runtime.mpi.messages import Order
from benchrunner.runtime.ranks import Call, Ranks
from benchrunner.runtime.workload import Workload
from benchrunner.settings.engine import EngineSettings, Layout
from benchrunner.settings.fields import flag_of, in_identity, needing_support
from benchrunner.settings.run import JobSettings
from benchrunner.store import manifest
from benchrunner.store.manifest import Attempt, Stamp
from benchrunner.types import Completion, Passage, Request
from benchrunner.version import __version__

PACKAGES = ("torch", "transformers", "tokenizers", "mpi4py")


class Session:
    """It raises and never exits. `open` learns what can be known without the weights, and `load` loads them once."""

    facts: Facts
    settings: EngineSettings  # with every "auto" decided, so that all ranks load the same
    tokenizer: Tokenizer

    def __init__(self, ranks: Ranks, command: Sequence[str], began: float) -> None:
        self.ranks, self.began = ranks, began
        self.stamp = Stamp(
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            command=["benchrunner", *secrets.hidden_in_command(command)],
            job=launchers.job_id(os.environ),
        )
        self.interrupted = False  # by a KeyboardInterrupt, which the API passes on once the summary is written
        self.layout: Layout | None = None  # once it is open
        self.doing = "calling the engine"  # for progress lines and errors
        self.server: Server | None = None  # the one that --serve started, while it should be running
        self.server_log: Path | None = None
        self.launches = 0  # of such servers
        self.shares_with_cpu_reference = False  # for work that would otherwise start a server again and again
        self._longest = 0
        self._loaded: list[Loaded] = []

    def open(self, job: JobSettings, dry_run: bool = False, is_reference: bool = False) -> None:
        """It starts the job's server if it has one. Any other server is stopped, unless the job `is_reference`."""
        asked, parallelism, stall_s = job.engine, job.parallelism, job.stall_timeout
        secrets.hidden_in([asked.args, asked.config, asked.base_url])  # from here on, no message shows them
        self.ranks.stall_s, size = stall_s, self.ranks.world.size
        # Without a launcher, a dry run plans for as many ranks as one replica needs.
        layout = layouts.resolve(asked, parallelism, None if dry_run and size == 1 else size)
        asked = replace(asked, layout=layout, stall_timeout=stall_s)
        if asked.gpu_memory and dry_run and (asked.name, asked.device) == ("transformers", "auto"):
            asked = replace(asked, device="cuda")  # the job will have GPUs, although this host may not
        if asked.serve and asked.name != "openai":
            raise UsageError(
                f"--serve starts a server, which is tested as --engine openai. Leave out --engine {asked.name}."
            )
        if dry_run and asked.serve and (missing := program_is_missing(asked.serve)):
            log.warn(f"warning: {missing}")
        if not dry_run and (asked.serve or not is_reference):
            asked = self.serving(asked)
        self.__dict__.pop("identity", None)  # that of the engine that was open before
        self._unloaded = registry.create(asked)  # it only answers questions
        self.facts = facts = self._unloaded.facts()
        if facts.missing and not dry_run:
            raise UsageError(facts.missing)
        if facts.missing:
            log.warn(f"warning: {facts.missing}")
        for option in chain(*map(needing_support, (asked, asked.sampling, parallelism))):
            if option not in facts.supports:
                raise UsageError(f"The {asked.name} engine cannot honour {flag_of(option)}.")
        self.settings = replace(
            asked,
            dtype=facts.dtype,
            device=facts.device,
            revision=facts.revision or asked.revision,
            batch_size=asked.batch_size or facts.batch_size,
        )
        self.tokenizer, self.layout = configs.load_tokenizer(self.settings), layout

    def serving(self, engine: EngineSettings) -> EngineSettings:
        """The settings with the URL of their server, which is then the only one that runs."""
        if self.server and self.server.command != engine.serve:
            self.stop_server()
        if not engine.serve:
            return engine
        if not self.server:
            configs.load_tokenizer(engine)  # a wrong --model is told before the minutes of a launch
            log.say(f"Starting {secrets.hidden_in_line(engine.serve)}")
            self.launches += 1
            with log.Countdown("waiting for the server", 1):
                self.server = Server(engine.serve, self.server_log, self.ranks.stall_s, self.ranks.check).__enter__()
        return replace(engine, base_url=self.server.url)

    def stop_server(self) -> None:
        server, self.server = self.server, None
        if server:
            server.__exit__()

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All about the engine that affects answers. Hashing the weights downloads them if they are on the hub."""
        settings, layout, weights = self.settings, self.settings.layout, self._unloaded.weights_identity()
        if weights and settings.lora:
            weights = digests.of_value([weights, digests.of_tree(Path(settings.lora))])
        return manifest.stored_identity(
            {
                "engine": settings.name,
                "engine_version": self.facts.version,
                "engine_code": sources.identity(registry.plug_in_module(settings.name)),
                "server": dict(self.facts.server) or None,
                "weights": weights,
                "model": None if weights else settings.model,
                "engine_args": dict(settings.args) or None,
                "dtype": settings.dtype,
                "device": settings.device,
                "tp": layout.tp,
                "pp": layout.pp,
                "cp": layout.cp,
                "batch_size": "auto" if self.facts.batch_tokens else settings.batch_size,
                "prefix_reuse": self.facts.prefix_reuse,
                **in_identity(settings.sampling),
                **in_identity(settings),
                "tokenizer": self.tokenizer.identity,
            }
        )

    def provenance(self) -> Attempt:
        world, versions = self.ranks.world, {"benchrunner": __version__, "python": platform.python_version()}
        for package in PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        return Attempt(
            **dict(self.stamp),
            layout=self.settings.layout,
            versions=versions | {"mpi": world.library},
            hosts=[
                {"rank": rank, "host": place.host, "threads": place.threads} for rank, place in enumerate(world.places)
            ],
        )

    def reserve(self, tokens: int) -> None:
        """Every client states its longest sequence before any of them loads."""
        self._longest = max(self._longest, tokens)

    def load(self) -> list[Loaded]:
        if not self._loaded:
            memory.check(self.settings, Workload(self._longest, forks=0))
            self.identity  # noqa: B018 (rank 0 fetches the weights before the others look for them)
            self._loaded = self.ranks.load(replace(self.settings, longest=self._longest))
            limit = min((rank.max_length for rank in self._loaded if rank.max_length), default=self._longest)
            if limit < self._longest:
                raise UsageError(
                    f"Once loaded, the engine holds {limit} tokens, and this run needs {self._longest}. "
                    f"Give it more memory, or use --lengths {limit}."
                )
            weights = max(rank.weight_bytes or 0 for rank in self._loaded)
            held = f", with up to {weights / 2**20:,.0f} MiB of weights on a rank" if weights else ""
            log.say(f"The engine is ready{held}.")
        return self._loaded

    def unload(self) -> None:
        """Frees the ranks, so that `open` can start on another engine."""
        if self._loaded:
            self.ranks.unload()
        self._loaded, self._longest = [], 0

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """For checks among other work. Unless it was opened to score prompts, the engine is loaded for them alone."""
        settings = self.settings
        if not settings.scoring:
            self.identity  # noqa: B018 (that of the other work)
            self.settings = replace(settings, scoring=True)
        yield
        if self.settings != settings and self._loaded:
            self.ranks.unload()
            self._loaded = []
        self.settings = settings

    def call(self, method: str | Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[list[Any]]:
        """Replicas share the calls. For each, in order, it returns what every rank of its replica returned."""
        self.load()
        makers = [
            partial(Call, f"{self.doing}, batch {index}", method, args, index) for index, args in enumerate(calls)
        ]
        results = {}
        with log.Countdown(self.doing, len(calls)) as countdown:
            for finished in self.ranks.map(makers):
                results[finished.call.tag] = finished.results
                countdown.advance(1)
        return [results[index] for index in range(len(calls))]

    def on_every_rank(self, doing: str, function: Callable[[Group], Any]) -> list[Any]:
        """For work that needs no engine."""
        return self.ranks.on_every_rank(doing, Order("together", (function,)))

    def generate(self, batches: Sequence[Sequence[Request]]) -> list[Completion]:
        done = []
        for batch, results in zip(batches, self.call("generate", [(b,) for b in batches]), strict=True):
            for request, completion in zip(batch, replies.agreed(results, len(batch), self.doing), strict=True):
                if error := replies.fault(len(request.ids), request.max_new_tokens, completion):
                    raise RunError(f"{self.doing}: {error}")
                done.append(completion)
        return done

    def logprobs(self, batches: Sequence[Sequence[Passage]]) -> list[list[float]]:
        values = []
        for batch, (result, *_) in zip(batches, self.call("logprobs", [(b,) for b in batches]), strict=True):
            if error := replies.logprobs_fault(batch, result):
                raise RunError(f"{self.doing}: {error}")
            values += result
        return values
