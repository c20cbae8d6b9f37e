import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support import BIN, ROOT, SMOL, Launched

RECIPES = dict(re.findall(r"## (.+)\n\n```sh\n((?s:.*?))```", (ROOT / "docs/recipes.md").read_text()))
# The exit code of each command, and a line of its output. Random weights find no needles, so every threshold fails.
EXPECTED = {
    "Sign off a new engine": [(1, r"audit at 512 tokens: same model .* pass")],
    "Sign off a quantized build": [(1, r"audit at 512 tokens: KL divergence .* pass")],
    "Find the effective length": [(1, r"512 +fails")],
    "Find out why a gate failed": [(1, "log-odds drift"), (1, "behaves as if rope_theta were")],
    "Run nightly in CI": [(1, "Verdict: FAIL"), (1, "Verdict: FAIL"), (0, "Verdict: PASS"), (0, "Wrote history.html")],
    "Run on Slurm in a container": [(0, "It fits in 80.0 GiB")],
}


def test_every_recipe_is_found():
    assert RECIPES.keys() == EXPECTED.keys()
    assert len(RECIPES) == (ROOT / "docs/recipes.md").read_text().count("\n## ")


@pytest.mark.system
@pytest.mark.parametrize("title", RECIPES)
def test_its_commands_reach_their_verdicts_on_a_tiny_model(title, tiny_model, tmp_path):
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(tiny_model, "build")
    for plan in Path("examples").glob("*.toml"):
        plan.write_text(plan.read_text().replace(SMOL, str(tiny_model)))
    env = {"MODEL": str(tiny_model), "BUILD": "build", "PATH": f"{BIN}:{os.environ['PATH']}"}
    commands = RECIPES[title].replace("\\\n", "").splitlines()
    for command, (code, line) in zip(commands, EXPECTED[title], strict=True):
        result = Launched(["bash", "-c", command], tmp_path, env).wait(280)
        assert result.code == code and re.search(line, result.out + result.err), (
            command,
            result.out[-1500:],
            result.err,
        )
