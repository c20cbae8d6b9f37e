"""Tiny tokenizers and random models, made on the spot."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchrunner.models.architectures import auto_class
from benchrunner.tasks import catalog

VOCABULARY = 509  # a prime, so that no rank count divides it
CHAT = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Head counts and widths that 2, 3 and 4 ranks divide unevenly, with each family's own features switched on.
FAMILIES = {
    "llama": {"num_attention_heads": 9, "num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True},
    "mistral": {"num_attention_heads": 10, "num_key_value_heads": 5, "sliding_window": 24},
    "qwen2": {
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 40,
        "max_window_layers": 1,
    },
    "qwen3": {"num_attention_heads": 8, "num_key_value_heads": 4},
}


def save_tokenizer(folder, chat=CHAT):
    """In the manner of Llama 2: it adds BOS, its template writes BOS too, and tokens may span lines."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    backend.decoder = decoders.Metaspace(prepend_scheme="never")
    special = ["<unk>", "<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>"]
    alphabet = [chr(code) for code in range(32, 127)] + ["\n"]
    specs = [catalog.load(name).generator for name in ("passkey", "number_string")]
    corpus = [spec.filler * 3 + spec.needle + spec.question for spec in specs] + [f"{n * 7919:x}" for n in range(3000)]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(corpus * 5, trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    tokenizer.chat_template = chat
    tokenizer.save_pretrained(folder)
    return folder


def save_model(folder, family="llama", seed=0, shard="1GB", **overrides):
    shape = {"hidden_size": 56, "head_dim": 8, "intermediate_size": 97, "num_hidden_layers": 2}
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    options = shape | ids | {"max_position_embeddings": 1024} | FAMILIES.get(family, {}) | overrides
    if family == "llama":
        options["hidden_size"] = 8 * options["num_attention_heads"]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **{name: value for name, value in options.items() if value is not None})
    )
    # Stock initialisation has zero biases, unit norms and nearly uniform attention, all of which would hide faults.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder, max_shard_size=shard)
    return save_tokenizer(folder)


def plain_generate(folder, prompts, new_tokens, **options):
    """What transformers alone gives: for each prompt, the new ids and their log-probabilities."""
    results = []
    for ids in prompts:
        auto = auto_class(AutoConfig.from_pretrained(folder))
        model = auto.from_pretrained(folder, dtype=torch.float32)
        output = model.generate(
            torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long),
            max_new_tokens=new_tokens,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=True,
            **options,
        )
        new = output.sequences[0, len(ids) :].tolist()
        results.append((new, [row[0].log_softmax(-1)[i].item() for row, i in zip(output.logits, new, strict=True)]))
    return results


def save_built_engine(folder, checkpoint, tp=1, architecture="LlamaForCausalLM"):
    """What the stand-in TensorRT-LLM runners load."""
    folder.mkdir()
    model = {"architecture": architecture, "dtype": "float32", "mapping": {"tp_size": tp, "pp_size": 1}}
    build = {"max_seq_len": 1024, "max_input_len": 64, "max_batch_size": 4, "max_beam_width": 2}
    config = {"version": "1.2.1", "pretrained_config": model, "build_config": build | {"gather_context_logits": True}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "rank0.engine").write_text(str(checkpoint))
    return folder
