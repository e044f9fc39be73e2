"""Random-weight models with the shapes of large pretrained ones, under tokenizers of small ones."""

from pathlib import Path

import torch
import transformers

_MPNET = "sentence-transformers/all-mpnet-base-v2"
_T0_3B = {
    **{"d_model": 2048, "d_ff": 5120, "d_kv": 64, "num_heads": 32, "num_layers": 24, "vocab_size": 32128},
    **{"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "decoder_start_token_id": 0},
}
_LLAMA_3B = {
    **{"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "vocab_size": 128256},
    **{"num_attention_heads": 24, "num_key_value_heads": 8, "tie_word_embeddings": True},
    "initializer_range": 0.005,  # larger weights amplify rounding, and no two implementations agree
}
_DEBERTA_LARGE = {
    **{"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16},
    **{"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_biased_input": False},
    **{"pooler_hidden_size": 1024, "id2label": dict(enumerate(["contradiction", "neutral", "entailment"]))},
}
_SHAPES = {  # name: (Auto class, model type, settings, tokenizer)
    "t0_3b": ("AutoModelForSeq2SeqLM", "t5", _T0_3B, "google/flan-t5-small"),
    "llama_3b": ("AutoModelForCausalLM", "llama", _LLAMA_3B, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "deberta_large": ("AutoModelForSequenceClassification", "deberta", _DEBERTA_LARGE, _MPNET),
    "mpnet": ("AutoModel", "mpnet", {"max_position_embeddings": 514}, _MPNET),
}


def create_random_model(name: str, models_directory: Path) -> Path:
    """Return the directory of the model `name`, which is written on first use."""
    auto_class, model_type, settings, tokenizer_name = _SHAPES[name]
    if (directory := models_directory / name).exists():
        return directory
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(model_type, **settings)
        model = getattr(transformers, auto_class).from_config(config, dtype=torch.bfloat16)
    if model_type == "t5":  # its initial output layer gives logits in the hundreds
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) * 0.02)
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(tokenizer_name).save_pretrained(directory)
    if name == "mpnet":
        from sentence_transformers import SentenceTransformer

        SentenceTransformer(str(directory), device="cpu").save(str(directory), create_model_card=False)
    del model
    torch.cuda.empty_cache()
    return directory
