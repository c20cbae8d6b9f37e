"""PP: each stage holds a run of decoder layers. Every stage runs the model's own forward, with stubs for the rest."""

import math
from collections import UserDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from benchrunner.engines.builtin.parallel.axes import Axis
from benchrunner.engines.builtin.runner import CacheFilled
from benchrunner.models.architectures import Layer, decoder_layers


class StageDone(Exception):
    """Ends a forward pass once this stage's last layer has sent its output on."""


def costs(layers: Sequence[Layer], embedding: int, tokens: int) -> list[float]:
    """The numbers that each layer holds for a sequence of this length. The ends also hold the embedding and head."""
    totals = [float(layer.weights + layer.cache(tokens)) for layer in layers]
    for end in (0, -1):
        totals[end] += embedding
    return totals


def balance(costs: Sequence[float], stages: int) -> list[range]:
    """The runs of layers, none of them empty, that minimize the cost of the costliest."""
    before = [0.0, *accumulate(costs)]
    # For each number of leading layers: the cost of the costliest stage so far, and the stages.
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}
    for stage in range(stages):
        best = {
            stop: min(
                (
                    (max(costliest, before[stop] - before[start]), [*runs, range(start, stop)])
                    for start, (costliest, runs) in best.items()
                    if start < stop
                ),
                key=lambda option: option[0],
            )
            for stop in range(stage + 1, len(costs) + 1)
        }
    return best[len(costs)][1]


class Stage:
    """One rank's span of layers. Other layers put out NaN, so a model that reads them cannot be wrong in silence."""

    def __init__(self, axis: Axis, span: range) -> None:
        self.axis, self.span = axis, span
        self.is_last = axis.rank == axis.size - 1
        self._received: Any = None

    def cut(self, model: Any) -> None:
        """Empties the other stages' layers. A loader then reads none of their weights."""
        layers = decoder_layers(model)
        for index, layer in enumerate(layers):
            if index not in self.span:
                hollow(layer)
                layer.forward = partial(self._stand_in, index)
        if not self.is_last:
            layers[self.span[-1]].register_forward_hook(self._send, with_kwargs=True)
        self.layers = layers

    def run(
        self, forward: Callable[[], torch.Tensor], cache: Any, shape: Sequence[int], wanted: bool
    ) -> torch.Tensor | None:
        """The last stage's logits, on every stage, if they are wanted. If not, nobody waits, and the stages overlap.

        `shape` is that of the pass's token ids.
        """
        self._received, logits = None, None
        with suppress(StageDone, CacheFilled):
            logits = forward()
        self._advance_foreign_layers(cache, *shape)
        if not wanted:
            return logits
        if self.is_last:
            for rank in range(self.axis.rank):
                self.axis.send(logits, rank)
        else:
            logits = self.axis.receive(self.axis.size - 1)
        self.axis.finish_sends()
        return logits

    def shed_ends(self, model: Any, is_unchanged: Callable[[], bool]) -> None:
        """Collective. Frees the head and the embedding. A trial shows whether later stages must keep the embedding."""
        embedding = model.get_input_embeddings()
        forward, width, dtype = embedding.forward, embedding.weight.shape[-1], embedding.weight.dtype
        if self.axis.rank > 0:
            embedding.forward = lambda ids: torch.full((*ids.shape, width), math.nan, dtype=dtype, device=ids.device)
        if not is_unchanged():
            embedding.forward = forward
        elif self.axis.rank > 0:
            free(embedding)
        if not self.is_last:
            free(model.get_output_embeddings())

    def receive(self) -> Any:
        return self.axis.receive(self.axis.rank - 1)

    def send(self, value: Any) -> None:
        self.axis.send(value, self.axis.rank + 1)

    def _stand_in(self, index: int, *args: Any, **kwargs: Any) -> Any:
        if self._received is None:
            self._received, shared = self.receive()
            for name, value in _side_channels(kwargs).items():
                value.update(shared[name])
        if index == self.span.start - 1:
            output, self._received = self._received, _unknown(self._received)
            return output
        # A model may reshape between its layers, so an early stub keeps the shape that it was given.
        return _unknown(args[0] if args and isinstance(self._received, torch.Tensor) else self._received)

    def _send(self, layer: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        shared = {name: dict(value) for name, value in _side_channels(kwargs).items()}
        self.send((output, shared))
        raise StageDone

    def _advance_foreign_layers(self, cache: Any, sequences: int, tokens: int) -> None:
        """Positions and masks are read from the lengths of these layers, so each gets one number for each token."""
        zeros = torch.zeros(sequences, 1, tokens, 1, device=self.axis.device)
        for index, layer in enumerate(cache.layers if cache is not None else ()):
            if index not in self.span and hasattr(layer, "get_seq_length"):
                if hasattr(layer, "keys"):
                    layer.update(zeros, zeros)
                if hasattr(layer, "conv_states"):
                    layer.update_conv_state(zeros[..., 0], conv_kernel_size=1)


def cutting(base: Any, cut: Callable[[Any], None]) -> type:
    """A model's class that cuts itself as it is built."""

    def build(model: Any, *args: Any, **kwargs: Any) -> None:
        base.__init__(model, *args, **kwargs)
        cut(model)

    return type(base.__name__, (base,), {"__init__": build, "__module__": base.__module__})


def free(module: Any) -> None:
    """Empties a module's parameters, but keeps the dtype and device that models ask for. A tied twin stays whole."""
    for part in module.modules():
        for name, value in part.named_parameters(recurse=False):
            empty = torch.empty(0, dtype=value.dtype, device=value.device)
            part._parameters[name] = torch.nn.Parameter(empty, requires_grad=False)


def hollow(module: Any, keep: Any = None) -> None:
    """Leaves nothing to load. Parts without a matrix stay as shells, since some models reach into their layers."""
    for name, child in list(module.named_children()):
        if child is keep:
            continue
        if any(value.ndim > 1 for value in child.parameters(recurse=False)):
            delattr(module, name)
        else:
            hollow(child, keep)
    module._parameters.clear()
    for name in module._buffers.keys() - module._non_persistent_buffers_set:
        delattr(module, name)
    module._is_hf_initialized = True


def _side_channels(kwargs: dict[str, Any]) -> dict[str, Any]:
    """What layers hand each other beside their output, such as keys and values that they share."""
    return {name: value for name, value in kwargs.items() if isinstance(value, dict | UserDict)}


def _unknown(like: Any) -> Any:
    def blank(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_full((), math.nan).expand(tensor.shape) if tensor.is_floating_point() else tensor

    return tree_map_only(torch.Tensor, blank, like)
