"""What must mean the same under transformers 4 and 5. scripts/test-oldest runs it under both."""

import json

import pytest
import transformers

from benchrunner.engines.protocol import EngineSettings
from benchrunner.errors import UsageError
from benchrunner.models import configs
from tests import tiny
from tests.engines.test_builtin import load, one_by_one

YARN = {"rope_parameters.rope_type": "yarn", "rope_parameters.factor": 4.0}


def test_a_rope_override_in_either_spelling_changes_the_model_and_its_window(tiny_model):
    def logprobs(config):
        return [done.logprobs for done in one_by_one(load(tiny_model, config=config))]

    older = {"rope_scaling": {"type": "yarn", "factor": 4.0}}
    assert logprobs(YARN) == logprobs(older) != logprobs({})
    assert logprobs({"rope_theta": 50.0}) == logprobs({"rope_parameters.rope_theta": 50.0}) != logprobs({})
    assert configs.stated_window(EngineSettings(model=str(tiny_model), config=YARN)) == 4096


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_other_libraries_get_whole_values_and_nothing_else(tmp_path, family):
    folder = tiny.save_model(tmp_path, family)
    assert configs.resolved_overrides(folder, EngineSettings()) == {}
    sent = configs.resolved_overrides(folder, EngineSettings(config=YARN))
    rope = sent.get("rope_parameters") or sent["rope_scaling"]
    assert (len(sent), sent["max_position_embeddings"], rope["original_max_position_embeddings"]) == (2, 4096, 1024)
    assert rope.get("rope_theta", 10000) == 10000 and rope["factor"] == 4


def test_rope_in_the_newer_spelling_is_read_or_refused_but_never_ignored(tmp_path):
    config = tiny.save_model(tmp_path) / "config.json"
    stored = {name: value for name, value in json.loads(config.read_text()).items() if not name.startswith("rope")}
    config.write_text(json.dumps(stored | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}))
    if transformers.__version__.startswith("4."):
        with pytest.raises(UsageError, match="ignores"):
            configs.load_config(tmp_path, EngineSettings())
    else:
        assert configs.rope(configs.load_config(tmp_path, EngineSettings()))["rope_theta"] == 5e5
