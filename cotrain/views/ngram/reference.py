"""Predicting with an exported n-gram classifier, without cotrain."""

import json
import unicodedata
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from scipy import sparse, special
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize


def predict_proba(directory: str | Path, texts: list[str]) -> np.ndarray:
    config = json.loads(Path(directory, "classifier.json").read_bytes())
    tensors = load_file(Path(directory, "weights.safetensors"))
    texts = [unicodedata.normalize("NFKC", text[: config["max_characters"]]) for text in texts]
    analyzers = {"word": {"token_pattern": r"\w+|[^\w\s]"}, "character": {"analyzer": "char_wb"}}
    blocks = []
    for name, options in analyzers.items():
        vectorizer = HashingVectorizer(
            n_features=2**22, ngram_range=(1, config[f"max_{name}_ngram"]), alternate_sign=False, norm=None
        )
        counts = vectorizer.set_params(**options).transform(texts)[:, tensors[f"{name}.buckets"]]
        counts.data = (1 + np.log(counts.data)) * tensors[f"{name}.idf"][counts.indices]
        blocks.append(normalize(counts))
    features = sparse.hstack(blocks)
    weight = sparse.csr_array(
        (tensors["weight.data"], tensors["weight.indices"], tensors["weight.indptr"]),
        shape=(features.shape[1], len(config["classes"])),
    )
    return special.softmax((features @ weight).toarray() + tensors["bias"], axis=1)
