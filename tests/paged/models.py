"""Tiny random models for the paged engine, one for each kind of layer that it runs."""

# ruff: noqa: C408 (keywords read better than quoted keys here)

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny

WINDOW = 4096
KINDS = {
    "llama": "dense",
    "ministral": "windowed",
    "phi3": "longrope",
    "deepseek_v32": "sparse",
    "granitemoehybrid": "hybrid",
}


def fields_of(kind, threshold):
    """`threshold` is the size of a sliding window and of a top-k, and the length at which LongRoPE switches."""
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 1.5, 4.0, 8.0], "factor": WINDOW / threshold}
    switch = {"original_max_position_embeddings": threshold}
    return {
        "dense": dict(head_dim=8),
        "windowed": dict(head_dim=8, sliding_window=threshold, layer_types=["sliding_attention", "full_attention"]),
        "longrope": dict(**switch, rope_parameters=dict(rope_type="longrope", rope_theta=1e4, **switch, **factors)),
        "sparse": dict(
            num_key_value_heads=10, q_lora_rank=32, kv_lora_rank=16, qk_rope_head_dim=4, qk_nope_head_dim=4,
            v_head_dim=8, index_n_heads=16, index_head_dim=16, index_topk=threshold, first_k_dense_replace=2,
        ),
        "hybrid": dict(
            layer_types=["linear_attention", "full_attention"], num_local_experts=0, shared_intermediate_size=134,
            mamba_n_heads=10, mamba_d_head=16, mamba_d_state=8, mamba_chunk_size=32, attention_multiplier=8**-0.5,
            position_embedding_type="rope",
        ),
    }[kind]  # fmt: skip


def save(folder, kind="dense", threshold=512, seed=0):
    """Its output depends strongly on its input."""
    torch.manual_seed(seed)
    shape = dict(
        vocab_size=tiny.VOCABULARY, hidden_size=80, intermediate_size=134, num_hidden_layers=2, num_attention_heads=10,
        num_key_value_heads=5, max_position_embeddings=WINDOW, initializer_range=0.3, tie_word_embeddings=False,
        bos_token_id=1, eos_token_id=2, pad_token_id=2,
    )  # fmt: skip
    family = next(family for family in KINDS if KINDS[family] == kind)
    config = AutoConfig.for_model(family, **shape | fields_of(kind, threshold))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # heads that remember from a few tokens to about a thousand
            weight.data = torch.logspace(-3, -0.5, len(weight)).log()
    model.save_pretrained(folder)
    return tiny.save_tokenizer(folder)
