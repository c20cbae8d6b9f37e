"""What every reference is: a checkpoint that it loads, in order to score token sequences by teacher forcing."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.models import configs, hub
from benchrunner.settings.engine import EngineSettings


class Reference(ABC):
    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings  # which checkpoint it is. Nothing is read until it is needed

    @staticmethod
    def refuse_adapter_or_window(candidate: EngineSettings, reference_model: str | None) -> None:
        if not reference_model and (candidate.lora or candidate.attention_window):
            raise UsageError("The reference has no adapter or window. Name a model that has, with --reference-model.")

    @cached_property
    def folder(self) -> Path:
        return hub.locate(self.settings.model, self.settings.revision, weights=True)

    @cached_property
    def config(self) -> Any:
        return configs.load_config(self.folder, self.settings)

    @cached_property
    def weights_identity(self) -> str:
        return hub.identity(self.folder)

    @abstractmethod
    def close(self) -> None:
        """Frees the model's memory for the candidate."""
