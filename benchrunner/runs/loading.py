"""Loading the engine once, and only if some work needs it."""

from dataclasses import replace

from benchrunner.engines.protocol import Loaded
from benchrunner.errors import UsageError
from benchrunner.reports import console, terminal
from benchrunner.runs.crew import Crew
from benchrunner.runs.planning import EnginePlan


class Loader:
    def __init__(self, engine: EnginePlan, crew: Crew) -> None:
        self.engine, self.crew = engine, crew
        self._longest = 0
        self._loaded: list[Loaded] = []

    def reserve(self, tokens: int) -> None:
        """Every piece of work states its longest sequence before any of them loads."""
        self._longest = max(self._longest, tokens)

    def load(self) -> list[Loaded]:
        if not self._loaded:
            self.engine.weights  # noqa: B018 (fetched once, before the ranks look for them)
            self._loaded = self.crew.load(replace(self.engine.settings, longest=self._longest))
            limit = min((rank.max_length for rank in self._loaded if rank.max_length), default=self._longest)
            if limit < self._longest:
                raise UsageError(
                    f"Once loaded, the engine holds {limit} tokens, and this run needs {self._longest}. "
                    f"Give it more memory, or use --lengths {limit}."
                )
            console.say(terminal.loaded(self._loaded))
        return self._loaded
