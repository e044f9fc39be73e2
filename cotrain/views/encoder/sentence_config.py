"""Reading a checkpoint's sentence-transformers configuration. This module reads only JSON."""

from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from typing import Any

from cotrain.runtime.checkpoints import Checkpoint
from cotrain.types import UserError

# These modules load only JSON, tokenizer files and weights. Others import classes that their files name.
_SUPPORTED_MODULES = {
    *("Transformer", "StaticEmbedding", "Pooling", "WeightedLayerPooling"),
    *("Dense", "LayerNorm", "Dropout", "Normalize"),
}
# Other loading options can select pickled weights or download attention kernels.
_SUPPORTED_LOADING_OPTIONS = {"trust_remote_code", "dtype", "torch_dtype", "add_pooling_layer"}
_DEFAULT_TRANSFORMER_SETTINGS = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_POOLING_BY_MODE = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}


@dataclass(frozen=True)
class Module:
    class_path: str
    checkpoint: Checkpoint  # its directory

    @property
    def name(self) -> str:
        """The class name for a module of sentence-transformers, and the full path for any other."""
        is_builtin = self.class_path.startswith("sentence_transformers.")
        return self.class_path.rpartition(".")[2] if is_builtin else self.class_path


def read_modules(checkpoint: Checkpoint) -> list[Module]:
    """Return the entries of modules.json: none if the checkpoint is not a sentence-transformers model."""
    modules = []
    for entry in checkpoint.read_json("modules.json") or []:
        path = PureWindowsPath(entry["path"])  # parses both separators
        if path.anchor or ".." in path.parts:
            raise UserError(
                f"modules.json of {checkpoint.name} names {entry['path']!r}, which is outside the model's "
                "directory. Use a self-contained model."
            )
        modules.append(
            Module(entry["type"], replace(checkpoint, directory=checkpoint.directory / entry["path"]))
        )
    return modules


def find_input_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Return the directory that holds the tokenizer and the transformer or static embeddings."""
    modules = read_modules(checkpoint)
    return modules[0].checkpoint if modules else checkpoint


def read_default_prompt(checkpoint: Checkpoint) -> str:
    config = checkpoint.read_json("config_sentence_transformers.json") or {}
    return (config.get("prompts") or {}).get(config.get("default_prompt_name")) or ""


def read_max_sequence_length(checkpoint: Checkpoint) -> int | None:
    """Return the token count at which sentence-transformers truncates, if the checkpoint states one."""
    source = find_input_checkpoint(checkpoint)
    return _read_transformer_settings(source).get("max_seq_length") or (
        source.read_json("tokenizer_config.json") or {}
    ).get("model_max_length")


def detect_plain_pooling(checkpoint: Checkpoint) -> str | None:
    """Return "mean" or "first" if the embedding is only that pooling of a transformer's output, else None."""
    modules = read_modules(checkpoint)
    names = [module.name for module in modules]
    if names not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return None
    config = checkpoint.read_json("config_sentence_transformers.json") or {}
    has_custom_settings = any(
        value and key != "max_seq_length" and value != _DEFAULT_TRANSFORMER_SETTINGS.get(key)
        for key, value in _read_transformer_settings(modules[0].checkpoint).items()
    )
    if has_custom_settings or config.get("truncate_dim") or read_default_prompt(checkpoint):
        return None
    pooling = modules[1].checkpoint.read_json("config.json") or {}
    modes = pooling.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_enabled in pooling.items()
        if key.startswith("pooling_mode_") and is_enabled
    ]
    return _POOLING_BY_MODE.get(modes if isinstance(modes, str) else "+".join(modes))


def require_supported_modules(checkpoint: Checkpoint) -> None:
    """Refuse a model whose modules would import, download or unpickle code."""
    for module in read_modules(checkpoint):
        if (cause := _find_unsupported_setting(module)) is not None:
            raise UserError(
                f"{checkpoint.name} needs {cause}, and cotrain runs no code that a model names. Use another "
                "model, or set encoder.pooling=mean to pool its transformer's output instead."
            )


def _find_unsupported_setting(module: Module) -> str | None:
    if module.name not in _SUPPORTED_MODULES:
        return f"the module {module.class_path}"
    if module.name == "Dense":
        activation = (module.checkpoint.read_json("config.json") or {}).get("activation_function")
        if activation and not activation.startswith("torch.nn."):
            return f"the activation function {activation}"
    if module.name == "Transformer":
        settings = _read_transformer_settings(module.checkpoint)
        options = {"tokenizer_name_or_path"} if settings.get("tokenizer_name_or_path") else set()
        for key in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
            options |= set(settings.get(key) or {}) - _SUPPORTED_LOADING_OPTIONS
        if options:
            return f"the loading option {min(options)}"
        if (module.checkpoint.directory / "adapter_config.json").exists():
            return "the base model that its adapter_config.json names"
    return None


def _read_transformer_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Read sentence_bert_config.json, which early releases named after the architecture."""
    settings: dict[str, Any] = {}
    for path in sorted(checkpoint.directory.glob("sentence_*_config.json"), reverse=True):
        settings |= checkpoint.read_json(path.name)
    return settings
