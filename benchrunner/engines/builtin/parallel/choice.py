"""Which layouts a model can run in, known from its config alone."""

from functools import cached_property
from typing import Any

from benchrunner.engines.builtin.parallel import plans, shards
from benchrunner.errors import UsageError
from benchrunner.models import architectures
from benchrunner.settings.engine import Layout, Parallelism


class Choice:
    def __init__(self, config: Any, trust_remote_code: bool) -> None:
        self.config, self.trust_remote_code = config, trust_remote_code

    @cached_property
    def skeleton(self) -> Any:
        return architectures.skeleton(self.config, self.trust_remote_code)

    def default(self, ranks: int) -> Parallelism | None:
        """One replica on all ranks: TP as far as it is exact, and PP for the rest."""
        # A sparse layer ranks its keys, and there a sum in another order can pick other ones.
        widths = [1] if architectures.sparse_layer_types(self.config) else range(ranks, 0, -1)
        options = (Parallelism(tp, ranks // tp) for tp in widths if ranks % tp == 0)
        return next((option for option in options if not self.why_not(option.tp or 1, option.pp, 1)), None)

    def check(self, layout: Layout) -> None:
        if reason := self.why_not(layout.tp, layout.pp, layout.cp):
            raise UsageError(f"The transformers engine cannot run {reason}. {self.advice(layout)}")

    def advice(self, refused: Layout) -> str:
        """The widest replica that works."""
        ranks = refused.ranks
        for width in (width for width in range(ranks, 1, -1) if ranks % width == 0):
            option = self.default(width)
            if option and (option.tp, option.pp, option.cp) != (refused.tp, refused.pp, refused.cp):
                flags = f"--tp {option.tp}" + (f" --pp {option.pp}" if option.pp > 1 else "")
                return f"Use {flags}." if width == ranks else f"Use {flags} for {ranks // width} replicas."
        return f"Use --tp 1 for {ranks} replicas."

    def why_not(self, tp: int, pp: int, cp: int) -> str | None:
        if cp > 1 and (sparse := architectures.sparse_layer_types(self.config)):
            return f"CP {cp}: its {', '.join(sparse)} layers need all of their cache on one rank"
        if pp > 1 and (depth := len(architectures.decoder_layers(self.skeleton) or ())) < pp:
            return f"PP {pp}: it has {depth} layers that can be moved"
        if tp > 1 and (reason := self._why_not_tp(tp, combined=pp * cp > 1)):
            return f"TP {tp}: {reason}"
        return None

    def _why_not_tp(self, tp: int, combined: bool) -> str | None:
        if shards.applies(self.config):
            heads = self.config.num_attention_heads
            return f"{heads} attention heads cannot be split {tp} ways" if tp > heads else None
        return plans.why_not(self.skeleton, getattr(self.config, "quantization_config", None) or {}, tp, combined)
