"""What runs on every rank: a worker, which holds the engine and does what the coordinator asks."""

import gc
import inspect
import threading
import time
from collections.abc import Callable
from typing import Any

from benchrunner.engines import registry
from benchrunner.engines.group import Group
from benchrunner.engines.protocol import Engine, EngineSettings, Loaded
from benchrunner.errors import explain
from benchrunner.runtime.mpi.messages import Done, Exit, Failed, Order, WorkerHeartbeat
from benchrunner.runtime.mpi.watchdog import Watchdog
from benchrunner.runtime.mpi.world import Channel, World

HEARTBEAT_S = 0.5


class Worker:
    def __init__(self, world: World, watchdog: Watchdog) -> None:
        self.world, self.watchdog = world, watchdog
        self.engine: Engine | None = None
        self._last_heartbeat, self._concurrent = 0.0, False

    def serve(self) -> int:
        """Follows orders until the job ends, and returns its exit code."""
        while True:
            order = self.world.receive(Channel.WORKER, 60)
            if isinstance(order, Exit):
                return order.code
            if order and order.method == "call" and self._concurrent:
                threading.Thread(target=self._follow, args=(order,), daemon=True).start()
            elif order:
                self._follow(order)

    def _follow(self, order: Order) -> None:
        rank = self.world.rank
        try:
            value = getattr(self, order.method)(*order.args)
            self.world.send(0, Channel.COORDINATOR, Done(rank, value, order.ticket))
        except BaseException as error:  # an engine's sys.exit too: the other ranks would wait for ever
            self.world.send(0, Channel.COORDINATOR, Failed(rank, explain(error), order.ticket))

    def load(self, settings: EngineSettings) -> Loaded:
        self.watchdog.engaged = True
        self._concurrent = settings.concurrency > 1
        group = self.world.group(self.world.rank // len(settings.layout.members(0)), self._heartbeat)
        self.engine = registry.create(settings)
        return self.engine.load(group) or Loaded()

    def call(self, method: str | Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """A function may yield its list in parts, each of which counts as progress."""
        if isinstance(method, str):
            return getattr(self.engine, method)(*args)
        if not inspect.isgeneratorfunction(method):
            return method(self.engine, *args)
        whole = []
        for part in method(self.engine, *args):
            whole += part
            self._heartbeat()
        return whole

    def together(self, function: Callable[[Group], Any]) -> Any:
        return function(self.world.group(0, self._heartbeat))

    def unload(self) -> None:
        engine, self.engine = self.engine, None
        if engine is not None:
            engine.close()
            del engine
            gc.collect()  # another engine may follow, and need its memory

    def _heartbeat(self) -> None:
        if time.monotonic() - self._last_heartbeat > HEARTBEAT_S:
            self._last_heartbeat = time.monotonic()
            self.world.send(0, Channel.COORDINATOR, WorkerHeartbeat(self.world.rank))
