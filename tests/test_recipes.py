import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support import BIN, ROOT, SMOL, Launched

RECIPES = dict(re.findall(r"## (.+)\n\n```sh\n((?s:.*?))```", (ROOT / "docs/recipes.md").read_text()))


def test_every_recipe_is_found():
    assert len(RECIPES) == (ROOT / "docs/recipes.md").read_text().count("\n## ") == 6


@pytest.mark.system
@pytest.mark.parametrize("title", RECIPES)
def test_its_commands_reach_a_verdict_on_a_tiny_model(title, tiny_model, tmp_path):
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(tiny_model, "build")
    for plan in Path("examples").glob("*.toml"):
        plan.write_text(plan.read_text().replace(SMOL, str(tiny_model)))
    env = {"MODEL": str(tiny_model), "BUILD": "build", "PATH": f"{BIN}:{os.environ['PATH']}"}
    for command in RECIPES[title].replace("\\\n", "").splitlines():
        result = Launched(["bash", "-c", command], tmp_path, env).wait(280)
        assert result.code in (0, 1) and "Traceback" not in result.err, (command, result.out[-1500:], result.err)
        assert "Verdict: " in result.out or "Wrote " in result.out
