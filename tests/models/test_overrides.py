"""--config changes the model or is refused, and the window follows."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from benchrunner.errors import UsageError
from benchrunner.models import configs
from benchrunner.settings.engine import EngineSettings
from tests import tiny, zoo

FULL, SLIDING = "full_attention", "sliding_attention"
SMALL = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_attention_heads": 2, "vocab_size": 64}
SMALL |= {"num_key_value_heads": 2, "num_hidden_layers": 2, "max_position_embeddings": 1024, "pad_token_id": 0}
MIXED = {"layer_types": [SLIDING, FULL], "sliding_window": 8}
YARN = {"rope_scaling": {"type": "yarn", "factor": 4.0}}

by_layer_type = pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 has one table for RoPE")


def saved(kind, **fields):
    if kind == "wrapper":
        scaled = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
        transformers.Gemma3Config(text_config=SMALL | MIXED | scaled).save_pretrained(kind)
    else:
        transformers.AutoConfig.for_model(kind, **SMALL | fields).save_pretrained(kind)
    return Path(kind)


def load(folder, overrides):
    return configs.load_config(folder, EngineSettings(config=overrides))


def logits(config):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config.get_text_config())(torch.arange(40)[None]).logits


@by_layer_type
@pytest.mark.parametrize("overrides", [YARN, {f"rope_parameters.{FULL}": YARN["rope_scaling"]}])
def test_yarn_reaches_the_full_layers_and_widens_the_window(overrides):
    folder = saved("olmo3", **MIXED)
    plain, changed = load(folder, {}), load(folder, overrides)
    assert (configs.window(plain), configs.window(changed)) == (1024, 4096)
    assert changed.rope_parameters[SLIDING] == plain.rope_parameters[SLIDING]
    assert not torch.equal(logits(changed), logits(plain))
    sent = configs.resolved_overrides(folder, EngineSettings(config=overrides))
    assert sent["max_position_embeddings"] == 4096 and sent["rope_parameters"][SLIDING]["rope_theta"] == 500000
    assert sent["rope_parameters"][FULL]["original_max_position_embeddings"] == 1024


@by_layer_type
def test_yarn_on_the_sliding_layers_leaves_the_window():
    config = load(saved("olmo3", **MIXED), {f"rope_parameters.{SLIDING}": YARN["rope_scaling"]})
    assert configs.window(config) == 1024


def test_a_factor_that_the_global_layers_were_trained_with_is_already_in_the_window():
    config = load(saved("wrapper"), {})
    assert (configs.rope(config)["factor"], configs.window(config)) == (8, 1024)


@pytest.mark.parametrize("prefix", ["", "text_config."])
@pytest.mark.parametrize(("name", "value"), [("rope_theta", 50.0), ("sliding_window", 3), ("rms_norm_eps", 0.5)])
def test_a_wrapper_passes_overrides_to_its_text_config(prefix, name, value):
    folder, overrides = saved("wrapper"), {prefix + name: value}
    assert not torch.equal(logits(load(folder, overrides)), logits(load(folder, {})))
    sent = configs.resolved_overrides(folder, EngineSettings(config=overrides))
    assert list(sent) == ["text_config"] and sent["text_config"]["hidden_size"] == 16


def test_layer_types_follow_the_fields_that_they_are_made_from():
    folder, overrides = saved("qwen3"), {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    assert load(folder, overrides).layer_types == [FULL, SLIDING]
    assert not torch.equal(logits(load(folder, overrides)), logits(load(folder, {})))
    assert configs.resolved_overrides(folder, EngineSettings(config=overrides))["layer_types"] == [FULL, SLIDING]

    off = load(saved("qwen3", **overrides), {"use_sliding_window": False})
    assert (off.layer_types, off.sliding_window) == ([FULL, FULL], None)


def test_a_window_that_the_file_states_and_turns_off_can_be_turned_on():
    file = saved("qwen2", max_window_layers=0) / "config.json"
    file.write_text(file.read_text().replace('"sliding_window": null', '"sliding_window": 6'))
    config = load(file.parent, {"use_sliding_window": True})
    assert (config.layer_types, config.sliding_window) == ([SLIDING, SLIDING], 6)


@pytest.mark.parametrize(
    ("kind", "fields", "overrides", "message"),
    [
        ("qwen3", {}, {"sliding_window": 4}, "Add --config use_sliding_window=true"),
        ("qwen3", {}, {"use_sliding_window": True, "sliding_window": 4}, "depends on .*max_window_layers"),
        ("qwen3", {}, {"layer_types": [FULL, SLIDING]}, "without a sliding_window"),
        ("qwen3", MIXED | {"use_sliding_window": True}, {"max_window_layers": 0}, "states its own layer_types"),
        (
            "qwen3",
            {},
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0, "initializer_range": 0.5},
            "reads initializer_range",
        ),
        ("llama", {}, {"rope_parameters.factor": 4}, "ignores it"),
        ("llama", {}, YARN | {"rope_parameters.facter": 4}, "facter"),
        ("llama", {}, {"rope_parameters.rope_type": "yarn"}, "needs a factor"),
        ("llama", {}, YARN | {"rope_scaling.factor": "big"}, "takes a number"),
        ("llama", {}, {f"rope_parameters.{FULL}.rope_theta": 5}, "same RoPE in all"),
        ("llama", {}, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {}, {"rope_scaling": 4}, "takes a table"),
        ("llama", {}, {"vocab_size": 4, "vocab_size.x": 1}, "a value of its own"),
        ("gpt2", {}, YARN, "does not use RoPE"),
        ("wrapper", {}, {"nonsense": 1}, "no such field"),
        ("wrapper", {}, {"text_config": 1}, "Name a field"),
        pytest.param("olmo3", {"layer_types": [SLIDING] * 2}, YARN, "apart for sliding_attention", marks=by_layer_type),
    ],
)
def test_an_override_that_would_change_nothing_is_refused(kind, fields, overrides, message):
    with pytest.raises(UsageError, match=message):
        load(saved(kind, **fields), overrides)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("gemma4", YARN, "proportional RoPE"),
        ("mistral4", {"partial_rotary_factor": 0.5}, "qk_rope_head_dim"),
        ("mistral4", {"rope_scaling": None}, "qk_rope_head_dim"),
    ],
)
def test_an_override_that_would_not_fit_the_heads_is_refused(family, overrides, message):
    if (zoo.FAMILIES[family][1] or family) not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    with pytest.raises(UsageError, match=message):
        load(zoo.build(family, Path(family)), overrides)


def test_yarn_is_refused_where_alibi_takes_the_place_of_rope():
    transformers.FalconConfig(alibi=True).save_pretrained("falcon")
    with pytest.raises(UsageError, match="does not use RoPE"):
        load(Path("falcon"), YARN)


def test_a_length_that_needs_yarn_gets_flags_that_work(cli, tiny_model):
    command = ["prepare", "passkey", "--model", tiny_model, "--lengths", "1500,2500", "--stop", 2, "--out", "p.jsonl"]
    refusal = cli(*command)
    assert refusal.refused("--config rope_parameters.rope_type=yarn --config rope_parameters.factor=3 ")
    assert cli(*command, *re.search("add (--config.*) to extend", refusal.err)[1].split()).code == 0


def test_yarn_is_not_offered_where_it_cannot_help(cli, scripted):
    folder = tiny.save_tokenizer(saved("wrapper"))
    scaled = cli("prepare", "passkey", "--model", folder, "--lengths", "2k", "--out", "p.jsonl")
    without_config = scripted("--lengths", "2k", window=1024)
    for result in (scaled, without_config):
        assert result.refused("does not fit this model's 1024") and "YaRN" not in result.err


def test_a_field_of_the_checkpoint_that_the_model_never_reads_is_refused(cli, smol):
    result = cli("passkey", "--model", smol, "--lengths", 256, "--config", "rope_interleaved=true", "--dry-run")
    assert result.refused("nothing in a llama model reads rope_interleaved")
