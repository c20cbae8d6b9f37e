"""Two checkpoints: the first layer at which their hidden states part, and the tensors that differ there."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchrunner.audits.explain.locating import Named
from benchrunner.engines.builtin import teacher_forcing, weights
from benchrunner.errors import UsageError
from benchrunner.models import hub
from benchrunner.references.builtin import Reference
from benchrunner.store.audit import EXACT

TOKENS, MOST_TENSORS = 256, 5
FLOAT32_ROUNDING = 1e-4  # of a hidden state, relative to its size
Differences = dict[str, float | None]


def candidate_of(reference: Reference) -> dict[str, Any] | None:
    """The settings that load the candidate's checkpoint, if it is at hand and is not the reference's."""
    engine = reference.audit.manifest.engine
    try:
        folder = hub.locate(engine.model, engine.revision, weights=True)
    except UsageError:  # such as a built engine, or a name that only its server knows
        return None
    if hub.identity(folder) == reference.description["weights"]:
        return None
    return {"model": engine.model, "revision": engine.revision, "config": engine.config}


def compare(reference: Reference, candidate: dict[str, Any]) -> tuple[Named | None, Differences]:
    """There is no name if the tensors are alike there: the configs then differ, which the suspects can tell."""
    folders = [
        hub.locate(candidate["model"], candidate["revision"]),
        hub.locate(reference.settings.model, reference.settings.revision),
    ]
    contexts = map(reference.audit.context, reference.audit.manifest.contexts)
    ids, states = next((own for own in contexts if len(own) >= TOKENS), None), []
    for other in (candidate, {}):
        reference.load(EXACT, **other)
        call = ((ids or reference.audit.prompt(reference.audit.manifest.probes[0]))[:TOKENS],)
        ranks = reference.session.call(teacher_forcing.hidden_states, [call])[0]
        states.append({layer: state for own in ranks for layer, state in own.items()})
    rounding = _rounding(folders)
    layer = next((n for n in sorted(states[1]) if _distance(states[0].get(n), states[1][n]) > rounding), None)

    def is_there(name: str) -> bool:
        """The embedding comes before the first layer, and the head after the last."""
        number = re.search(r"\.(\d+)\.", f".{name}")
        if number:
            return int(number[1]) == layer
        return layer is None or (layer == 0 and bool(re.search("emb|w[tp]e", name)))

    differences = {name: gap for name, gap in _differences(folders, is_there).items() if gap is None or gap > rounding}
    if not differences:
        return None, {}
    name = next(iter(differences))
    where = "only after their last layer" if layer is None else f"first in layer {layer}"
    sentence = f"The engine is true to its checkpoint, which differs from the reference {where}, most in {name}."
    return Named("weights", sentence, layer=layer), dict(list(differences.items())[:MOST_TENSORS])


def _distance(state: Any, reference: Any) -> float:
    """Token by token, since a few tokens have states that dwarf all others."""
    if state is None or state.shape != reference.shape:
        return np.inf
    return float(np.mean(np.linalg.norm(state - reference, axis=-1) / np.linalg.norm(reference, axis=-1)))


def _rounding(folders: list[Path]) -> float:
    """A copy that is stored in another dtype differs by that dtype's rounding in every layer."""
    firsts = [next(source for _, shape, source in weights.tensors(folder) if len(shape) == 2) for folder in folders]
    dtypes = {source[:1].dtype for source in firsts}
    if len(dtypes) == 1:
        return FLOAT32_ROUNDING
    return 2 * max(
        torch.finfo(dtype).eps for dtype in {torch.float16, *dtypes} if dtype.is_floating_point and dtype.itemsize > 1
    )


def _differences(folders: list[Path], is_wanted: Callable[[str], bool]) -> Differences:
    """Relative to the reference, the largest first."""
    ours, theirs = (
        {name: source[...] for name, _, source in weights.tensors(folder) if is_wanted(name)} for folder in folders
    )
    found: Differences = {}
    for name, tensor in theirs.items():
        own = ours.get(name)
        if own is None or own.shape != tensor.shape or (own.itemsize == 1) != (tensor.itemsize == 1):
            found[name] = None
        elif gap := (own.float() - tensor.float()).norm():
            found[name] = float((gap / tensor.float().norm().clamp(min=1e-9)).nan_to_num(nan=1e9, posinf=1e9))
    return dict(sorted(found.items(), key=lambda item: -(item[1] or 0)))
