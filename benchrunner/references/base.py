"""What every reference is: a checkpoint that it loads, in order to score token sequences by teacher forcing."""

from abc import ABC, abstractmethod

from benchrunner.engines.checkpoint import Checkpoint
from benchrunner.errors import UsageError
from benchrunner.settings.engine import EngineSettings


class Reference(Checkpoint, ABC):
    @staticmethod
    def refuse_adapter_or_window(candidate: EngineSettings, reference_model: str | None) -> None:
        if not reference_model and (candidate.lora or candidate.attention_window):
            raise UsageError("The reference has no adapter or window. Name a model that has, with --reference-model.")

    @abstractmethod
    def close(self) -> None:
        """Frees the model's memory for the candidate."""
