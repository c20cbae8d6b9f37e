"""Checkpoints with random weights that are large enough to time and weigh. They have the default model's tokenizer."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.support import SMOL

COMMON = {
    "hidden_size": 512,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "intermediate_size": 1536,
    "vocab_size": 49152,
    "max_position_embeddings": 16384,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
LINEAR = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
LATENT = {"num_attention_heads": 16, "num_key_value_heads": 16, "num_hidden_layers": 2, "q_lora_rank": 256}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("llama", {}),
    "hybrid": ("qwen3_5_text", LINEAR),  # three recurrent layers for each one with attention
    "windows": ("gpt_oss", {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 512}),
    "latents": ("deepseek_v3", LATENT),
    "experts": ("qwen3_moe", {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512}),
}


def save(name: str, folder: Path) -> Path:
    if not folder.exists():
        kind, own = SHAPES[name]
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **COMMON | own)).bfloat16().save_pretrained(folder)
        AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder
