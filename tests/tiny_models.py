"""Tiny random-weight models of real architectures, with real tokenizers."""

import shutil

import torch
import transformers
from huggingface_hub import hf_hub_download

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FLAN = "google/flan-t5-small"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

_DEBERTA = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "pooler_hidden_size": 16}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
_CAUSAL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
_LLAMA = {**_CAUSAL, "intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
}
_GEMMA4 = {  # per-layer embeddings need token ids
    **_LLAMA,
    "final_logit_softcapping": 2.0,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": 49152,
    "layer_types": ["sliding_attention", "full_attention"],
}
_GEMMA3N = {**_GEMMA4, "num_kv_shared_layers": 0, "laurel_rank": 4, "activation_sparsity_pattern": [0.0, 0.0]}

ENCODERS = {  # name: (model type, config overrides)
    "bert": ("bert", {}),
    "roberta": ("roberta", {"type_vocab_size": 1}),
    "xlm-roberta": ("xlm-roberta", {"type_vocab_size": 1}),
    "camembert": ("camembert", {"type_vocab_size": 1}),
    "distilbert": ("distilbert", {"hidden_dim": 32}),
    "mpnet": ("mpnet", {}),
    "deberta": ("deberta", {**_DEBERTA, "position_biased_input": False}),  # as deberta-large-mnli
    "deberta-v2": ("deberta-v2", {**_DEBERTA, "conv_kernel_size": 3}),
    "deberta-v3": (
        "deberta-v2",
        {**_DEBERTA, "position_buckets": 8, "share_att_key": True, "norm_rel_ebd": "layer_norm"},
    ),
    "albert": ("albert", {"embedding_size": 8}),
}
LANGUAGE_MODELS = {  # name: (model type, tokenizer name, config settings)
    "t0": ("t5", FLAN, {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "t5": ("t5", FLAN, {**_T5, "d_kv": 64}),  # a head size at which cross-attention is absorbed
    "bart": (
        "bart",
        FLAN,
        {"d_model": 16, "init_std": 0.3, "pad_token_id": 0}
        | {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")},
    ),
    **{
        model_type: (model_type, SMOLLM, _LLAMA)
        for model_type in ("llama", "mistral", "qwen2", "qwen3", "gemma", "phi3")
    },
    "gemma2": ("gemma2", SMOLLM, {**_LLAMA, "final_logit_softcapping": 2.0}),
    "gpt2": ("gpt2", SMOLLM, _CAUSAL),
    "gpt_neox": ("gpt_neox", SMOLLM, {**_CAUSAL, "intermediate_size": 32}),
    "bloom": ("bloom", SMOLLM, _CAUSAL),
    "mt5": ("mt5", FLAN, _T5),
    "smollm3": ("smollm3", SMOLLM, _LLAMA),
    "granite": ("granite", SMOLLM, {**_LLAMA, "logits_scaling": 3.0}),
    "qwen3_5": ("qwen3_5_text", SMOLLM, _LLAMA | _LINEAR_ATTENTION),
    "gemma3n": ("gemma3n_text", SMOLLM, _GEMMA3N),
    "gemma4": ("gemma4", SMOLLM, {"text_config": _GEMMA4}),  # its soft cap is nested
}


def create_tiny_encoder(name, directory):
    """Save a random three-way NLI model with MiniLM's tokenizer."""
    model_type, overrides = ENCODERS[name]
    settings = {**_CAUSAL, "num_hidden_layers": 3, "intermediate_size": 32, "max_position_embeddings": 34}
    labels = {"id2label": dict(enumerate(["contradiction", "neutral", "entailment"])), "pad_token_id": 0}
    return _save_model(
        "AutoModelForSequenceClassification", model_type, MINILM, settings | labels | overrides, directory
    )


def create_tiny_language_model(name, directory):
    model_type, tokenizer, settings = LANGUAGE_MODELS[name]
    _save_model(
        "AutoModelForSeq2SeqLM" if tokenizer == FLAN else "AutoModelForCausalLM",
        model_type,
        tokenizer,
        settings,
        directory,
    )
    if name == "t0":  # T0 ships a sentencepiece model and no tokenizer.json
        (directory / "tokenizer.json").unlink()
        for file in ("spiece.model", "tokenizer_config.json", "special_tokens_map.json"):
            shutil.copy(hf_hub_download(FLAN, file), directory)
    if name == "gpt2":  # a base model
        (directory / "chat_template.jinja").unlink()
    return directory


def _save_model(auto_class, model_type, tokenizer_name, settings, directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    config.get_text_config().vocab_size = len(tokenizer)
    torch.manual_seed(0)
    model = getattr(transformers, auto_class).from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # with zeros, a fast path that omits a bias would pass
            parameter.data.normal_(std=0.1)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
