"""What `explain` must not claim on a live server, and what its script must not say."""

import math
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import benchrunner
from tests.plain_server import PlainServer


def explained(server, **flags):
    with server.serving() as pointing:
        assert benchrunner.audit(**pointing, quick=True, out="run", **flags).verdict == "fail"
        return benchrunner.explain("run", base_url=pointing["base_url"], suspect="weights")


def reproduced(server):
    with server.serving() as pointing:
        return subprocess.run([sys.executable, "-I", "run/reproduce.py", pointing["base_url"]]).returncode


@pytest.mark.system
@pytest.mark.parametrize("seed", range(2))
def test_a_random_glitch_is_not_blamed_on_the_cache_or_a_batch(tiny_model, seed):
    def glitch(logits, at):
        return logits * (2 if random.Random(f"{seed} {at.request}").random() < 0.3 else 1)

    assert explained(PlainServer(tiny_model, fault=glitch)).cause.kind == "unknown"


def test_a_late_step_is_not_taken_for_a_position(tiny_model):
    server = PlainServer(tiny_model, fault=lambda logits, at: logits * (2 if at.step >= 12 else 1))
    assert explained(server).cause.kind in ("unknown", "late_decode")


def test_the_script_does_not_clear_a_server_whose_log_probabilities_it_cannot_read(tiny_model):
    def sharper(**options):
        return PlainServer(tiny_model, fault=lambda logits, at: logits * 1.5, **options)

    def writing(value):
        def edit(choice, body):
            if found := choice.get("logprobs"):
                found["token_logprobs"] = [value] * len(found["tokens"])
                found["top_logprobs"] = [dict.fromkeys(top, value) for top in found["top_logprobs"]]

        return edit

    explained(sharper())
    servers = [sharper(), sharper(gives="text"), sharper(edit=writing(None)), sharper(edit=writing(math.nan))]
    assert list(map(reproduced, servers)) == [1, 2, 2, 1]


@pytest.mark.system
def test_the_noise_of_a_quantized_build_is_not_the_fault(tiny_model):
    weights = shutil.copytree(tiny_model, Path("build")) / "model.safetensors"
    rounded = {name: value.to(torch.float8_e4m3fn).float() for name, value in load_file(weights).items()}
    save_file(rounded, weights, {"format": "pt"})
    server = PlainServer(Path("build"), fault=lambda logits, at: logits.roll(1) if at.together else logits)
    server.meeting_s = 0.2  # a quick audit has one batch, which must meet on a busy machine too
    result = explained(server, max_kl=0.3, reference_model=tiny_model)
    assert "together" in result.explanation.shrunk
    assert reproduced(server) == 1 and reproduced(PlainServer(Path("build"))) in (0, 2)  # its noise may change a token
