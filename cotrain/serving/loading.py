"""Loading the classifier of a run or an export. No code in its directory is executed."""

from importlib import import_module
from pathlib import Path

from safetensors import SafetensorError

from cotrain.serving.description import SavedModel
from cotrain.types import UserError
from cotrain.views.student import StoredStudent, Student

# The module with `load_student`, by the stored key `student`. Only the encoder's imports torch.
_LOADER_MODULES = {"encoder": "cotrain.views.encoder.loading", "ngram": "cotrain.views.ngram.classifier"}


def load_classifier(saved: SavedModel, device: str, dtype: str, cache_dir: Path) -> Student:
    stored = StoredStudent(saved.directory, saved.step_directory, saved.description.model_dump())
    loader = import_module(_LOADER_MODULES[saved.description.student])
    try:
        return loader.load_student(stored, device, dtype, cache_dir)
    except (FileNotFoundError, KeyError, ValueError, SafetensorError) as error:
        raise UserError(f"The model in {saved.directory} is damaged ({error}). Copy it again.") from error
