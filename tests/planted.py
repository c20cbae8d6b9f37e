"""The built-in engine with a fault planted from outside: `--engine tests.planted:Planted`, and PLANTED=<name>."""

import os
from dataclasses import replace
from unittest import mock

import torch

from benchrunner.engines.builtin import sampler
from benchrunner.engines.builtin.engine import TransformersEngine


def on_positions(engine, change):
    def hook(module, args, kwargs):
        return args, kwargs | {"position_ids": change(kwargs["position_ids"], kwargs["work"])}

    engine.runner.model.register_forward_pre_hook(hook, with_kwargs=True)


def decoding(work):
    return all(new.stop - new.start == 1 for new in work.rows.values())


def dropped_all_reduce(engine):
    engine.runner.model.model.layers[-1].mlp.down_proj._forward_hooks.clear()


def positions_off_by_one_in_decode(engine):
    on_positions(engine, lambda positions, work: positions + decoding(work))


def positions_stuck_past_256(engine):
    on_positions(engine, lambda positions, work: positions.clamp(max=256))


def perturbed_weight(engine):
    engine.runner.model.model.layers[0].mlp.down_proj.weight[:, 0] += 0.02


def unmasked_padding(engine):
    logprobs = engine.logprobs

    def padded(passages):
        pads = [max(len(other.ids) for other in passages) - len(passage.ids) for passage in passages]
        return logprobs(
            [replace(p, ids=[0] * n + p.ids, start=p.start + n) for p, n in zip(passages, pads, strict=True)]
        )

    engine.logprobs = padded


def short_logprobs(engine):
    logprobs = engine.logprobs
    engine.logprobs = lambda passages: [row[1:] for row in logprobs(passages)]


def logprobs_changed(change):
    def plant(engine):
        logprobs = engine.logprobs
        engine.logprobs = lambda passages: [list(map(change, row)) for row in logprobs(passages)]

    return plant


def sampling_with(**changes):
    def plant(engine):
        cumulative = sampler.cumulative
        return mock.patch.object(
            sampler, "cumulative", lambda logits, options: cumulative(logits, replace(options, **changes))
        )

    return plant


def one_number_for_the_batch(engine):
    def choose(samplers, weights):
        uniform = samplers[0].random.random()
        return torch.stack([torch.searchsorted(row, row[-1] * uniform, right=True) for row in weights])

    return mock.patch.object(sampler, "choose", choose)


FAULTS = {
    plant.__name__: plant
    for plant in (
        *(dropped_all_reduce, positions_off_by_one_in_decode, positions_stuck_past_256, perturbed_weight),
        *(unmasked_padding, short_logprobs, one_number_for_the_batch),
    )
} | {
    "positive": logprobs_changed(abs),
    "constant": logprobs_changed(lambda value: -0.5),
    "minus_infinity": logprobs_changed(lambda value: -9999.0 if value < -9 else value),
    "too_good": logprobs_changed(lambda value: value / 100),
    "hot_sampler": sampling_with(temperature=0.9),
    "no_top_p": sampling_with(top_p=1.0),
    "no_top_k": sampling_with(top_k=0),
}


class Planted(TransformersEngine):
    faults, patch = FAULTS, None

    def load(self, group):
        loaded = super().load(group)
        if name := os.environ.get("PLANTED"):
            self.patch = self.faults[name](self)
        if self.patch:
            self.patch.start()
        return loaded

    def close(self):
        if self.patch:
            self.patch.stop()
        super().close()
