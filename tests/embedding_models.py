"""Tiny sentence-transformers models, and a model with a Python tokenizer, for tests."""

import json
import string

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

EMBEDDING_SIZE = 16
PROMPT_OPTIONS = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}


def save_sentence_model(kind, get_tiny_model, directory):
    """Save the sentence-transformers model `kind`."""
    torch.manual_seed(0)
    architecture = {"last_token": "qwen2", "t5": "t5"}.get(kind, "bert")
    transformer = modules.Transformer(
        str(get_tiny_model(architecture)),
        max_seq_length=24,
        modality_config={"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        module_output_name="token_embeddings",
    )
    pooling_mode = {"max_dense": "max", "last_token": "lasttoken"}.get(kind, "mean")
    layers = [transformer, modules.Pooling(EMBEDDING_SIZE, pooling_mode, include_prompt=kind != "prompt")]
    if kind == "max_dense":
        layers.append(modules.Dense(EMBEDDING_SIZE, 12))
    if kind == "static":
        layers = [modules.StaticEmbedding(transformer.tokenizer, embedding_dim=EMBEDDING_SIZE)]
    options = {"prompt": PROMPT_OPTIONS, "truncated": {"truncate_dim": 10}}.get(kind, {})
    SentenceTransformer(modules=layers, device="cpu", **options).save(str(directory), create_model_card=False)
    return directory


def save_python_tokenizer_model(tokenizer_class, directory):
    """Save a RoBERTa without a head or pooler, with a vocabulary in the format of BERTweet and PhoBERT."""
    pieces = [*string.ascii_letters, *string.digits, *string.punctuation, "th", "the", "er", "in"]
    vocabulary = [f"{piece}{suffix}" for piece in pieces for suffix in ("", "@@")]
    config = transformers.RobertaConfig(
        vocab_size=len(vocabulary) + 5,
        hidden_size=EMBEDDING_SIZE,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=66,
        type_vocab_size=1,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    transformers.RobertaForMaskedLM(config).save_pretrained(directory)
    (directory / "vocab.txt").write_text("".join(f"{token} 1\n" for token in vocabulary))
    (directory / "bpe.codes").write_text("t h 9\nth e</w> 8\ne r 7\ni n 6\n")
    (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    return directory


def save_modernbert_model(get_tiny_model, directory):
    """Save a ModernBERT with local and global attention, and without sentence-transformers files."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(get_tiny_model("bert"))
    config = transformers.ModernBertConfig(
        vocab_size=len(tokenizer),
        hidden_size=EMBEDDING_SIZE,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        local_attention=8,
        initializer_range=0.3,
        pad_token_id=0,
        **dict.fromkeys(["bos_token_id", "cls_token_id"], tokenizer.cls_token_id),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], tokenizer.sep_token_id),
    )
    torch.manual_seed(0)
    transformers.ModernBertForMaskedLM(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
