"""Which files of a repository or directory make up a model. Python files are never among them."""

import json
import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from cotrain.types import UserError

CONFIG_FILES = "config.json", "modules.json"  # a model has at least one of them at its top level

# In transformers' order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_FILES = "adapter_model.safetensors", "adapter_model.bin"
_CONFIG_PATTERNS = "config*.json", "*_config.json", "modules.json", "chat_template.json", "*.jinja"
# The inputs from which tokenizer.json is built. Python tokenizers, such as BERTweet's, have only these.
VOCABULARY_PATTERNS = (
    *("*vocab*.json", "*vocab*.txt", "merges.txt", "dict.txt", "bpe.codes", "tekken.json"),
    *("*.model", "*.spm", "*.tiktoken", "*.tokenizer"),
    *("byte_maps.json", "emoji.json", "normalizer.json", "word_pronunciation.json", "word_shape.json"),
)
_TOKENIZER_PATTERNS = "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", *VOCABULARY_PATTERNS
# sentence-transformers names its modules' directories like 1_Pooling, or query_0_Transformer in a Router.
_MODULE_DIRECTORY = re.compile(r"(.+_)?\d+_[A-Z]\w*")


def matches_any(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def read_model_json(path: Path) -> Any:
    """Return the content of a model's JSON file, or None if the file does not exist."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else None
    except ValueError as error:
        raise UserError(f"{path} is corrupt ({error}). Copy or download the model again.") from error


def list_files(directory: Path) -> list[str]:
    """Return the relative paths of the files at most three levels deep, except hidden ones."""
    paths = (path for depth in (1, 2, 3) for path in directory.glob("/".join(["[!.]*"] * depth)))
    return [path.relative_to(directory).as_posix() for path in paths if path.is_file()]


def select_model_files(paths: Collection[str], read_json: Callable[[str], Any]) -> list[str]:
    """Return the files that loading the model reads, including shards that are absent from `paths`.

    Args:
        paths: The relative paths of all files in the repository or directory.
        read_json: Returns the content of one of `paths`, or None if it is unavailable.
    """
    modules = (read_json("modules.json") or []) if "modules.json" in paths else []
    directories = {PurePosixPath(module["path"]) for module in modules}
    directories |= {PurePosixPath(), PurePosixPath("additional_chat_templates")}
    parents = {PurePosixPath(path).parent for path in paths}
    for parent in sorted(parents):
        if parent.parent in directories and _MODULE_DIRECTORY.fullmatch(parent.name):
            directories.add(parent)
    selected = {
        str(path)
        for path in map(PurePosixPath, paths)
        if path.parent in directories and matches_any(path.name, _CONFIG_PATTERNS + _TOKENIZER_PATTERNS)
    }
    for directory in directories:
        for names in (WEIGHT_FILES, _ADAPTER_FILES):
            available = [path for name in names if (path := str(directory / name)) in paths]
            selected.update(available[:1])
            if available and available[0].endswith(".index.json"):
                shards = (read_json(available[0]) or {}).get("weight_map", {}).values()
                selected.update(str(directory / shard) for shard in shards)
    return sorted(selected)
