"""The code in an encoder's model card."""

import inspect
from dataclasses import dataclass

from cotrain.views.encoder.chunking import split_text
from cotrain.views.student import format_code_block

_PIPELINE = """\
from transformers import pipeline

classify = pipeline("text-classification", model=".", truncation=True, top_k=None)
for scores in classify({inputs}):
    print(scores[0]["label"], scores[0]["score"])
"""

_SENTENCE_TRANSFORMERS = """\
from sentence_transformers import SentenceTransformer

classes = {classes}
model = SentenceTransformer(".")
logits = model.encode({inputs}, convert_to_tensor=True)
for probs in logits.softmax(dim=-1):
    print(classes[probs.argmax()], float(probs.max()))
"""

_ONNX = """\
from onnxruntime import InferenceSession
from tokenizers import Tokenizer

classes = {classes}
tokenizer, session = Tokenizer.from_file("tokenizer.json"), InferenceSession("model.onnx")
rows = tokenizer.encode_batch({inputs})
fields = {{"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}}
inputs = {{node.name: [getattr(row, fields[node.name]) for row in rows] for node in session.get_inputs()}}
for probs in session.run(None, inputs)[0]:
    print(classes[probs.argmax()], float(probs.max()))
"""

_ONNX_WITH_PYTHON_TOKENIZER = """\
from onnxruntime import InferenceSession
from transformers import AutoTokenizer

classes = {classes}
tokenizer, session = AutoTokenizer.from_pretrained("{input_path}"), InferenceSession("model.onnx")
tokens = tokenizer({inputs}, padding=True, truncation=True, return_tensors="np")
for probs in session.run(None, {{node.name: tokens[node.name] for node in session.get_inputs()}})[0]:
    print(classes[probs.argmax()], float(probs.max()))
"""

_CHUNK_SETUP = """\
from tokenizers import Tokenizer


{split_text}

classes = {classes}
chunk_tokenizer = Tokenizer.from_file("{input_path}/tokenizer.json")
chunk_tokenizer.no_truncation()
chunk_tokenizer.no_padding()
"""

_CHUNKED_SENTENCE_TRANSFORMERS = f"""\
from itertools import pairwise
from typing import Any

from sentence_transformers import SentenceTransformer
{_CHUNK_SETUP}\
model = SentenceTransformer(".")
for text in {{inputs}}:
    chunks, _ = split_text(text, chunk_tokenizer, {{chunk_tokens}}, {{max_chunks}})
    probs = model.encode(chunks, convert_to_tensor=True).mean(dim=0).softmax(dim=0)
    print(classes[probs.argmax()], float(probs.max()))
"""

_CHUNKED_ONNX = f"""\
from itertools import pairwise
from typing import Any

import numpy as np
from onnxruntime import InferenceSession
{_CHUNK_SETUP}\
tokenizer, session = Tokenizer.from_file("tokenizer.json"), InferenceSession("model.onnx")
fields = dict(input_ids="ids", attention_mask="attention_mask", token_type_ids="type_ids")
for text in {{inputs}}:
    chunks, _ = split_text(text, chunk_tokenizer, {{chunk_tokens}}, {{max_chunks}})
    rows = tokenizer.encode_batch({{prompted_chunks}})
    names = [node.name for node in session.get_inputs()]
    inputs = dict(zip(names, ([getattr(row, fields[name]) for row in rows] for name in names)))
    scores = np.exp(np.log(session.run(None, inputs)[0].clip(min=1e-38)).mean(axis=0))
    print(classes[scores.argmax()], float(scores.max() / scores.sum()))
"""


@dataclass(frozen=True)
class Snippets:
    classes: list[str]
    field_count: int
    has_head: bool  # whether the export is a sequence-classification model of transformers
    input_path: str  # the directory of the tokenizer, relative to the export
    prompt: str  # prepended to each text for model.onnx; sentence-transformers does that itself
    has_rust_tokenizer: bool
    chunk_tokens: int | None  # None if rows are not split
    max_chunks: int

    def render_usage(self, onnx: bool) -> list[str]:
        """Return the Markdown blocks of the card's usage sections."""
        blocks = []
        if self.field_count > 2:
            blocks.append("Pass a pair: the first text column, and the others joined by line breaks.")
        if self.chunk_tokens:
            blocks.append("The model reads one chunk at a time, so this code splits and averages long texts.")
        blocks.append(self._render_library_code())
        if onnx:
            tokenizer_library = "tokenizers" if self.has_rust_tokenizer else "transformers"
            requirements = f"This needs only `onnxruntime` and `{tokenizer_library}`."
            blocks += ["## Use without torch", requirements, self._render_onnx_code()]
        return blocks

    def _render_library_code(self) -> str:
        if self.has_head and self.field_count > 1:
            return self._render_code(_PIPELINE, '[{"text": "The first field.", "text_pair": "The second."}]')
        template = _CHUNKED_SENTENCE_TRANSFORMERS if self.chunk_tokens else _SENTENCE_TRANSFORMERS
        return self._render_code(_PIPELINE if self.has_head else template, self._format_inputs(""))

    def _render_onnx_code(self) -> str:
        if self.chunk_tokens:
            return self._render_code(_CHUNKED_ONNX, self._format_inputs(""))
        template = _ONNX if self.has_rust_tokenizer else _ONNX_WITH_PYTHON_TOKENIZER
        return self._render_code(template, self._format_inputs(self.prompt))

    def _format_inputs(self, prompt: str) -> str:
        prefix = f"{prompt!r} + " if prompt else ""
        if self.field_count > 1:
            return f'[({prefix}"The first field.", "The second.")]'
        return f'[{prefix}"Your text goes here."]'

    def _render_code(self, template: str, inputs: str) -> str:
        prompted = (
            f"({self.prompt!r} + chunk[0], chunk[1])" if self.field_count > 1 else f"{self.prompt!r} + chunk"
        )
        code = template.format(
            **vars(self),
            inputs=inputs,
            split_text=inspect.getsource(split_text),
            prompted_chunks=f"[{prompted} for chunk in chunks]" if self.prompt else "chunks",
        )
        return format_code_block(code)
