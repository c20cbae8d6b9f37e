"""Tiny random checkpoints of today's long-context architectures, saved as the real ones are.

Every layer type of a family is present, and windows and sparse budgets are far below 300 tokens.
"""

import copy
import inspect
import json
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.tiny import VOCABULARY

WINDOW = 4096
FULL, SLIDING, LINEAR, INDEXED = "full_attention", "sliding_attention", "linear_attention", "indexed_attention"

# Each is applied to the text configs that have a field of that name. An indexer needs many heads: with few, several
# keys score exactly zero, and which of them torch's top-k keeps depends on where a prompt was cut into passes.
SMALL = dict(
    hidden_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, head_dim=16,
    max_position_embeddings=WINDOW, intermediate_size=96, moe_intermediate_size=32, shared_intermediate_size=32,
    shared_expert_intermediate_size=32, num_experts=4, num_local_experts=4, n_routed_experts=4, num_experts_per_tok=2,
    n_group=1, topk_group=1, first_k_dense_replace=1, linear_key_head_dim=16, linear_value_head_dim=16,
    linear_num_key_heads=2, linear_num_value_heads=4, linear_head_dim=16, linear_num_heads=4, index_topk=48,
    index_head_dim=16, index_n_heads=32, indexer_n_heads=32, indexer_head_dim=16, indexer_budget=48, hc_lowrank=16,
    bos_token_id=1, eos_token_id=2, pad_token_id=2,
)  # fmt: skip
SMALL_VISION = dict(
    hidden_size=32, intermediate_size=32, num_hidden_layers=1, depth=1, num_attention_heads=2, num_heads=2,
    num_key_value_heads=2, head_dim=16, out_hidden_size=64, projection_intermediate_size=32, vision_output_dim=32,
    projector_input_dim=32, projector_output_dim=32, position_embedding_size=16, num_position_embeddings=16,
)  # fmt: skip
MLA = dict(
    num_key_value_heads=4, head_dim=8, kv_lora_rank=32, q_lora_rank=32, qk_rope_head_dim=8, qk_nope_head_dim=16,
    v_head_dim=16,
)  # fmt: skip
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=32.0, original_max_position_embeddings=WINDOW // 32)
HYBRID = dict(num_hidden_layers=4, layer_types=[LINEAR, FULL] * 2)
LOCAL = dict(num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2, sliding_window=48)
SPARSE = dict(num_hidden_layers=4, layer_types=[LINEAR, INDEXED] * 2)
MROPE = dict(
    rope_parameters=dict(
        rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True
    )
)
MISTRAL_YARN = dict(rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1))

# name: (model_type, the wrapper's text model_type or None, text fields)
FAMILIES = {
    "llama": ("llama", None, {}),
    "qwen3": ("qwen3", None, {}),
    "qwen3_moe": ("qwen3_moe", None, {}),
    "qwen3_next": ("qwen3_next", None, HYBRID),
    "qwen3_5": ("qwen3_5", "qwen3_5_text", HYBRID | MROPE),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen3_5_moe_text", HYBRID | MROPE),
    "qwen4_moe": ("qwen4_moe", "qwen4_moe_text", SPARSE | MROPE),
    "gemma3": ("gemma3", "gemma3_text", LOCAL | dict(query_pre_attn_scalar=16, rope_parameters={
        SLIDING: dict(rope_type="default", rope_theta=1e4), FULL: dict(rope_type="linear", rope_theta=1e6, factor=8.0)})),
    "gemma4": ("gemma4", "gemma4_text", LOCAL | dict(
        global_head_dim=32, num_kv_shared_layers=2, hidden_size_per_layer_input=8, vocab_size_per_layer_input=VOCABULARY,
        final_logit_softcapping=30.0)),
    "gpt_oss": ("gpt_oss", None, LOCAL | dict(intermediate_size=64, rope_parameters=YARN)),
    "deepseek_v3": ("deepseek_v3", None, MLA | dict(rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=1.0))),
    "deepseek_v32": ("deepseek_v32", None, MLA),
    "deepseek_v4": ("deepseek_v4", None, dict(
        num_hidden_layers=4, num_key_value_heads=1, head_dim=32, q_lora_rank=32, o_groups=2, o_lora_rank=16,
        sliding_window=48, index_topk=12, partial_rotary_factor=0.25, mlp_layer_types=["hash_moe", "moe"] * 2,
        layer_types=["heavily_compressed_attention", "compressed_sparse_attention"] * 2,
        compress_rates=dict(compressed_sparse_attention=4, heavily_compressed_attention=32))),
    "glm4_moe": ("glm4_moe", None, dict(head_dim=16, attention_bias=True, use_qk_norm=True)),
    "glm_moe_dsa": ("glm_moe_dsa", None, MLA | dict(num_hidden_layers=4, indexer_types=["full", "full", "shared", "full"])),
    "glm5_next": ("glm5_next", "glm5_next_text", MLA | SPARSE | dict(
        qk_rope_head_dim=0, head_dim=0, index_kpool=4, mlp_layer_types=["dense"] + ["sparse"] * 3)),
    "llama4": ("llama4", "llama4_text", dict(
        num_hidden_layers=4, attention_chunk_size=48, floor_scale=48, intermediate_size_mlp=96, num_experts_per_tok=1,
        interleave_moe_layer_step=2, no_rope_layer_interval=2)),
    "mixtral": ("mixtral", None, {}),
    "mistral3": ("mistral3", "ministral3", MISTRAL_YARN),
    "mistral4": ("mistral3", "mistral4", MLA | dict(head_dim=24, rope_parameters=MISTRAL_YARN["rope_parameters"])),
    "phi3": ("phi3", None, dict(original_max_position_embeddings=256, rope_parameters=dict(
        rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 8, long_factor=[1.0 + i for i in range(8)],
        original_max_position_embeddings=256))),
    "olmo3": ("olmo3", None, LOCAL),
    "nemotron_h": ("nemotron_h", None, dict(
        layers_block_type=[LINEAR, "moe", FULL, "mlp"], num_hidden_layers=4, ssm_state_size=8, mamba_num_heads=8,
        mamba_head_dim=16, n_groups=2, chunk_size=32, moe_shared_expert_intermediate_size=32)),
    "granitemoehybrid": ("granitemoehybrid", None, HYBRID | dict(
        mamba_n_heads=8, mamba_d_head=16, mamba_d_state=8, mamba_chunk_size=32, attention_multiplier=0.25,
        embedding_multiplier=2.0, residual_multiplier=0.5, logits_scaling=2.0)),
    "minimax_m2": ("minimax_m2", None, {}),
    "minimax_m3": ("minimax_m3_vl", "minimax_m3_vl_text", dict(
        layer_types=[FULL, INDEXED], mlp_layer_types=["dense", "sparse"], dense_intermediate_size=96, rotary_dim=8,
        index_n_heads=2, index_block_size=16, index_topk_blocks=4)),
    "kimi_k25": ("kimi_k25", "deepseek_v3", MLA),
    "kimi_linear": ("kimi_linear", None, MLA | HYBRID | dict(
        q_lora_rank=None, num_experts_per_token=2, model_max_length=WINDOW, mlp_layer_types=["dense"] + ["sparse"] * 3)),
    "lfm2": ("lfm2", None, dict(num_hidden_layers=4, layer_types=["conv", FULL] * 2, block_auto_adjust_ff_dim=False)),
}  # fmt: skip
QUANTIZED = ("qwen3+fp8", "qwen3_moe+fp8", "deepseek_v3+fp8", "gpt_oss+mxfp4")
NAMES = (*FAMILIES, *QUANTIZED)


def build(name: str, folder: Path, seed: int = 0, **fields) -> Path:
    """Saves one of NAMES in `folder`, without a tokenizer. `fields` go to the text config."""
    family, _, scheme = name.partition("+")
    kind, text_kind, own = FAMILIES[family]
    torch.manual_seed(seed)
    config = _small(tf.CONFIG_MAPPING[text_kind or kind], SMALL, own | dict(vocab_size=VOCABULARY) | fields)
    if text_kind:
        wrapper = tf.CONFIG_MAPPING[kind]
        vision = wrapper().vision_config or tf.CONFIG_MAPPING[f"{kind}_vision"]()
        tied = dict(tie_word_embeddings=config.tie_word_embeddings)
        config = wrapper(text_config=config, vision_config=_small(type(vision), SMALL_VISION, {}), **tied)
    auto = tf.AutoModelForImageTextToText if text_kind else tf.AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.float32)
    _randomize(model)
    model.save_pretrained(folder)
    if scheme:
        _quantize(Path(folder), scheme)
    return Path(folder)


def _small(cls, table, own):
    known = set(inspect.signature(cls.__init__).parameters) | set(getattr(cls, "__dataclass_fields__", ()))
    return cls(**{key: value for key, value in table.items() if key in known} | copy.deepcopy(own))


@torch.no_grad()
def _randomize(model) -> None:
    """Sharp attention, and no norm, bias or sink left at a value that would hide a wrong slice."""
    for key, value in model.state_dict().items():
        if key.endswith("tid2eid"):  # DeepSeek V4 routes its first layers by token id
            value.copy_(torch.rand(len(value), 4).argsort(-1)[:, : value.shape[1]])
        elif not value.is_floating_point() or key.endswith(("inv_freq", "_min", "_max")):
            continue
        elif key.endswith("A_log"):  # slow decay, so that a dropped recurrent state shows
            value.uniform_(-5, -2)
        elif key.endswith("model.norm.weight") and model.config.tie_word_embeddings:
            value.add_(torch.randn_like(value) - 1)  # mixed signs, or a tied head would repeat the last token
        elif value.ndim > 1:
            value.normal_(0, 0.125 if "embed_tokens" in key and "gemma" in model.config.model_type else 0.2)
        else:
            value.add_(torch.randn_like(value), alpha=0.2)
            if key.endswith(("q_norm.weight", "q_layernorm.weight")) and model.config.model_type != "gemma4":
                value.add_(1.5)  # normed queries would attend almost evenly; Gemma 4 does not scale its scores down


def _quantize(folder: Path, scheme: str, block: int = 16) -> None:
    """Rewrites the file in the published layout. Real FP8 blocks are 128 wide."""
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for key, value in list(tensors.items()):
        if scheme == "fp8" and key.endswith("proj.weight"):
            blocks = value.unflatten(1, (-1, block)).unflatten(0, (-1, block))
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensors[key] = (blocks / scale).reshape(value.shape).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = scale[:, 0, :, 0].contiguous()
        elif scheme == "mxfp4" and key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = tensors.pop(key).shape
            shape = (experts, outputs, inputs // 32)
            tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(122, 125, shape, dtype=torch.uint8)
    config["quantization_config"] = {
        "fp8": dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[block, block]),
        "mxfp4": dict(quant_method="mxfp4", modules_to_not_convert=[
            "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]),
    }[scheme]  # fmt: skip
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
