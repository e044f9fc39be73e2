"""Exporting an encoder classifier, and predicting from the written files with their own libraries."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from cotrain.runtime.checkpoints import Checkpoint
from cotrain.runtime.progress import log
from cotrain.types import Example
from cotrain.views.encoder.chunking import average_chunks, compute_chunk_tokens
from cotrain.views.encoder.export.huggingface import write_model
from cotrain.views.encoder.export.onnx_graph import require_onnx, run_onnx_graph, write_onnx_graph
from cotrain.views.encoder.export.reference import (
    ReferenceModel,
    SentenceTransformersReference,
    TransformersReference,
)
from cotrain.views.encoder.export.snippets import Snippets
from cotrain.views.encoder.network import Encoder
from cotrain.views.encoder.sentence_config import find_input_checkpoint
from cotrain.views.encoder.tokenization import to_text_input
from cotrain.views.encoder.trainable_layers import TrainableLayers
from cotrain.views.student import ExportResult


def export_classifier(
    encoder: Encoder,
    trainable: TrainableLayers,
    classes: Sequence[str],
    directory: Path,
    probes: Sequence[Example],
    onnx: bool,
) -> ExportResult:
    if onnx:
        require_onnx()
    write_model(encoder, trainable, classes, directory)
    checkpoint, has_head = Checkpoint(directory.name, directory, ""), encoder.pooling == "head"
    reference: ReferenceModel = (
        TransformersReference(checkpoint)
        if has_head
        else SentenceTransformersReference(checkpoint, encoder.hardware)
    )
    chunks = encoder.split_rows(probes)
    texts = [to_text_input(example.texts) for example in chunks.examples]
    chunk_probabilities = {reference.library: reference.predict_proba(texts)}
    if onnx:
        log.info("Converting to ONNX.")
        # torch's tracing caches outlive this call, so the tensors that they keep must not map a file.
        for tensor in (*reference.parameters(), *reference.buffers()):
            tensor.data = tensor.data.clone()
        write_onnx_graph(reference, texts[:2], directory)
        batched, *unbatched = run_onnx_graph(reference, [texts, *([text] for text in texts)], directory)
        chunk_probabilities |= {"ONNX": batched, "ONNX with batch size 1": np.concatenate(unbatched)}
    snippets = Snippets(
        list(classes),
        len(probes[0].fields),
        has_head,
        find_input_checkpoint(checkpoint).directory.relative_to(directory).as_posix(),
        reference.prompt,
        reference.tokenizer.is_fast,
        compute_chunk_tokens(encoder.row_tokenizer) if encoder.max_chunks > 1 else None,
        encoder.max_chunks,
    )
    task_metadata = "pipeline_tag: text-classification" if has_head else "inference: false"
    return ExportResult(
        [task_metadata, f"library_name: {reference.library}"],
        snippets.render_usage(onnx),
        {
            library: average_chunks(torch.from_numpy(probs).double().log(), chunks.counts)
            .softmax(dim=1)
            .numpy()
            for library, probs in chunk_probabilities.items()
        },
    )
