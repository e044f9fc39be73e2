"""Writing a classifier in the layouts of transformers and sentence-transformers.

A classifier on sentence embeddings keeps its transformer in a subdirectory. With config.json at the root,
transformers' text-classification pipeline would load that transformer under a random head.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from cotrain.runtime.checkpoints import silence_transformers
from cotrain.storage.files import write_json
from cotrain.views.encoder.network import Encoder
from cotrain.views.encoder.sentence_encoder import SentenceEncoder, is_static
from cotrain.views.encoder.trainable_layers import TrainableLayers

TRANSFORMER_DIRECTORY = "0_Transformer"
_MODULES = {
    "Transformer": TRANSFORMER_DIRECTORY,
    "Pooling": "1_Pooling",
    "Normalize": "2_Normalize",
    "Dense": "3_Dense",
}


def write_model(
    encoder: Encoder, trainable: TrainableLayers, classes: Sequence[str], directory: Path
) -> None:
    with silence_transformers():
        if isinstance(encoder, SentenceEncoder) and encoder.pooling == "sentence_transformers":
            _write_sentence_model(encoder, trainable, directory)
        elif encoder.pooling == "head":
            _write_transformer(encoder, trainable, classes, directory)
        else:
            _write_modules(trainable, encoder.max_tokens, directory)
            _write_transformer(encoder, trainable, classes, directory / TRANSFORMER_DIRECTORY)


def _write_transformer(
    encoder: Encoder, trainable: TrainableLayers, classes: Sequence[str], directory: Path
) -> None:
    model = encoder.load_pretrained()
    if encoder.family and trainable.layers:
        stack = getattr(model.base_model, encoder.family.stack).layer
        for pretrained, trained in zip(stack[-len(trainable.layers) :], trainable.layers, strict=True):
            pretrained.load_state_dict(trained.state_dict())
    if encoder.family and trainable.dense is not None:
        model.set_submodule(encoder.family.dense, trainable.dense)
        model.set_submodule(encoder.family.output, trainable.output)
        model.config.id2label = dict(enumerate(classes))
        model.config.label2id = {name: index for index, name in enumerate(classes)}
        model.config.problem_type = "single_label_classification"
    model.save_pretrained(directory)
    _write_tokenizer(encoder, directory)


def _write_tokenizer(encoder: Encoder, directory: Path) -> None:
    """Save the tokenizer with the run's truncation and padding as its defaults."""
    tokenizer = encoder.input_checkpoint.load(
        "AutoTokenizer",
        model_max_length=encoder.max_tokens,
        padding_side="right",
        model_input_names=["input_ids", *["token_type_ids"] * encoder.has_token_types, "attention_mask"],
    )
    if tokenizer.pad_token is None:  # GPT-2 has none; padding is masked, so any special token works
        tokenizer.pad_token = tokenizer.eos_token
    if tokenizer.is_fast:
        configure_backend(tokenizer)
    tokenizer.save_pretrained(directory)
    _copy_python_vocabulary(tokenizer, encoder.input_checkpoint.directory, directory)


def configure_backend(tokenizer: Any) -> Any:
    """Return the Rust backend of `tokenizer`, set to truncate and pad for readers of tokenizer.json alone."""
    backend = tokenizer.backend_tokenizer
    backend.enable_truncation(tokenizer.model_max_length, direction=tokenizer.truncation_side)
    backend.enable_padding(
        direction=tokenizer.padding_side, pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token
    )
    return backend


def _copy_python_vocabulary(tokenizer: Any, source: Path, target: Path) -> None:
    """Restore the original files: BERTweet's tokenizer saves bpe.codes in a format that it misreads."""
    if not tokenizer.is_fast:
        for name in tokenizer.vocab_files_names.values():
            if (source / name).is_file():
                shutil.copyfile(source / name, target / name)


def _write_sentence_model(encoder: SentenceEncoder, trainable: TrainableLayers, directory: Path) -> None:
    """Save the checkpoint's own modules, followed by normalization and the classifier."""
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    def append_linear(weight: Tensor, bias: Tensor) -> None:
        model.append(Dense(weight.shape[1], weight.shape[0], True, nn.Identity(), weight, bias))

    model, size = encoder.load_sentence_model(), trainable.output.in_features
    if model.truncate_dim:  # `encode` would apply it to the logits, so it becomes a module
        model.truncate_dim = None
        append_linear(torch.eye(size, model.get_embedding_dimension()), torch.zeros(size))
    if not isinstance(model[-1], Normalize):
        model.append(Normalize())
    append_linear(*_fold_standardization(trainable))
    model[0].save_in_root = False
    model.save(str(directory), create_model_card=False)
    if not is_static(model):
        source = encoder.input_checkpoint.directory
        _copy_python_vocabulary(model.tokenizer, source, directory / TRANSFORMER_DIRECTORY)


def _write_modules(trainable: TrainableLayers, max_tokens: int, directory: Path) -> None:
    """Write the module files with the legacy keys, which older sentence-transformers releases read too."""
    class_count, size = trainable.output.weight.shape
    files: dict[str, Any] = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(_MODULES.items())
        ],
        f"{TRANSFORMER_DIRECTORY}/sentence_bert_config.json": {
            "max_seq_length": max_tokens,
            "do_lower_case": False,
        },
        f"{_MODULES['Pooling']}/config.json": {
            "word_embedding_dimension": size,
            "pooling_mode_cls_token": trainable.pooling == "first",
            "pooling_mode_mean_tokens": trainable.pooling == "mean",
        },
        f"{_MODULES['Dense']}/config.json": {
            "in_features": size,
            "out_features": class_count,
            "bias": True,
            "activation_function": "torch.nn.modules.linear.Identity",
        },
    }
    for name, value in files.items():
        write_json(directory / name, value)
    weight, bias = _fold_standardization(trainable)
    tensors = {"linear.weight": weight, "linear.bias": bias}
    save_file(tensors, directory / _MODULES["Dense"] / "model.safetensors")


@torch.no_grad()
def _fold_standardization(trainable: TrainableLayers) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of the output layer as a function of the unit-length embedding."""
    # W·(x - centre)/spread + b = (W/spread)·x + (b - (W/spread)·centre)
    weight = trainable.output.weight.double() / trainable.spread
    return weight.float(), (trainable.output.bias - weight @ trainable.centre.double()).float()
