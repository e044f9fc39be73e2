import csv
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cotrain.cli.export import main
from cotrain.serving import export
from cotrain.serving.model import open_model
from cotrain.serving.model_card import render_model_card
from cotrain.types import UserError
from cotrain.views.encoder.export import exporter, onnx_graph
from cotrain.views.student import ExportResult, InputLimits

KINDS = "mean", "head", "layers", "roberta", "deberta", "deberta-v2", "fine_tuned"
CLASSES = ["urgent", "billing", "other"]


def read_snippets(directory):
    return re.findall(
        r"```python\n(.*?)```", (directory / "README.md").read_text(encoding="utf-8"), re.DOTALL
    )


def read_tree(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", KINDS)
def test_card_snippet_reproduces_run_probabilities(kind, get_run, get_export, tickets, monkeypatch, capsys):
    directory = get_export(kind)
    monkeypatch.chdir(directory)
    capsys.readouterr()
    namespace = {}
    exec(read_snippets(directory)[0], namespace)
    assert capsys.readouterr().out.split()[0] in CLASSES

    model = open_model(directory)
    rows = list(csv.DictReader(tickets.read_text(encoding="utf-8").splitlines()))[::6]
    fields = [[row[name] for name in model.description.text] for row in rows]
    texts = [(first, "\n".join(rest)) if rest else first for first, *rest in fields]
    if "classify" in namespace:
        inputs = [
            text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]} for text in texts
        ]
        scores = [{score["label"]: score["score"] for score in row} for row in namespace["classify"](inputs)]
        probs = [[row[name] for name in CLASSES] for row in scores]
    else:
        assert namespace["classes"] == CLASSES
        probs = namespace["model"].encode(texts, convert_to_tensor=True).softmax(dim=-1).cpu()
    delivered = np.loadtxt(
        get_run(kind) / "predictions/pool.csv", delimiter=",", skiprows=1, usecols=(3, 4, 5)
    )
    np.testing.assert_allclose(probs, delivered[::6], atol=0.02)  # the run may have used bfloat16
    np.testing.assert_allclose(model.predict_proba(rows), delivered[::6], atol=0.02)


@pytest.mark.parametrize("kind", ["roberta", "deberta-v2"])
def test_onnx_snippet_runs_without_torch(kind, get_export):
    directory = get_export(kind)
    blocked_imports = "import sys; sys.modules.update(torch=None, transformers=None, cotrain=None)\n"
    process = subprocess.run(
        [sys.executable, "-c", blocked_imports + read_snippets(directory)[1]],
        cwd=directory,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    label, confidence = process.stdout.split()
    model, pair = open_model(directory), [("The first field.", "The second.")]
    if len(model.description.text) == 3:  # the third field follows a line break, which the tokenizer drops
        pair = [("The first field.", "The", "second.")]
    assert [label] == model.predict(pair)
    assert float(confidence) == pytest.approx(model.predict_proba(pair).max(), abs=0.02)


def test_exports_predict_without_importing_transformers(get_export):
    statements, expected = ["import sys; sys.modules['transformers'] = None; import cotrain"], []
    for directory in map(get_export, ("mean", "roberta", "fine_tuned")):
        model = open_model(directory)
        texts = [("I was charged twice",) * len(model.description.text)]
        statements.append(f"print(*cotrain.load({str(directory)!r}).predict({texts}))")
        expected += model.predict(texts)
    process = subprocess.run([sys.executable, "-c", "\n".join(statements)], capture_output=True, text=True)
    assert process.stdout.split() == expected, process.stderr


@pytest.mark.parametrize("kind", ["mean", "head", "roberta", "fine_tuned", "ngram"])
def test_export_contains_no_path_text_or_pickle(kind, get_export, serving_directory, tickets):
    text = list(csv.reader(tickets.read_text(encoding="utf-8").splitlines()))[1][1]
    for name, content in read_tree(get_export(kind)).items():
        assert name.suffix in (".json", ".safetensors", ".md", ".onnx")
        for private in (
            str(serving_directory),
            sys.prefix,
            f"{Path.home()}/",
            str(Path(export.__file__).parent),
            text,
        ):
            assert private.encode() not in content, (name, private)


def test_card_reports_accuracy_only_if_measured(get_export):
    measured, unmeasured = ((get_export(kind) / "README.md").read_text("utf-8") for kind in ("mean", "head"))
    assert "On 60 test rows with gold labels" in measured
    assert "accuracy" not in unmeasured
    assert "all-MiniLM-L6-v2" in unmeasured and "language model" in unmeasured


def test_card_escapes_names_and_warnings(get_run):
    changes = {"classes": ["<script>", "[a](b)", "up_1"], "warnings": ["No row was labelled <script>."]}
    description = open_model(get_run("mean")).description.model_copy(update=changes)
    prose = render_model_card(description, InputLimits("8 tokens", "", ""), ExportResult([], [], {}))
    assert r"&lt;script&gt;, \[a\](b), up_1" in prose
    assert "**Warning:** No row was labelled &lt;script&gt;." in prose


@pytest.mark.parametrize("defect", ["class order", "untrained layers"])
def test_incorrect_export_fails_verification_and_writes_nothing(defect, get_run, tmp_path, monkeypatch):
    write_model = exporter.write_model

    def write_defective_model(encoder, trainable, classes, directory):
        if defect == "class order":
            trainable.output.weight.data = trainable.output.weight.flip(0)
        else:
            trainable.last = encoder.create_trainable_layers(3).last
        write_model(encoder, trainable, classes, directory)

    monkeypatch.setattr(exporter, "write_model", write_defective_model)
    with pytest.raises(UserError, match="nothing was written"):
        main([str(get_run("roberta")), str(tmp_path / "new" / "model")])
    assert not list(tmp_path.iterdir())


def test_export_replaces_only_previous_export_files(get_run, get_export, tmp_path):
    (tmp_path / "notes.txt").write_text("user content")
    for target in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(UserError, match="not a cotrain export"):
            main([str(get_run("roberta")), str(target)])
    shutil.copytree(get_export("roberta"), tmp_path, dirs_exist_ok=True)
    assert main([str(get_run("deberta")), str(tmp_path)]) == 0
    assert read_tree(tmp_path) == {**read_tree(get_export("deberta")), Path("notes.txt"): b"user content"}


def test_export_can_overwrite_its_source(get_export, tmp_path):
    directory = shutil.copytree(get_export("mean"), tmp_path / "model")
    before = open_model(directory).predict_proba(["a refund"])
    open_model(directory).export(directory)
    np.testing.assert_array_equal(open_model(directory).predict_proba(["a refund"]), before)


def test_missing_onnx_extra_error_names_install_command(get_run, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graph, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install '\.\[onnx\]'"):
        main([str(get_run("roberta")), str(tmp_path / "model"), "--onnx"])
    assert not list(tmp_path.iterdir())
