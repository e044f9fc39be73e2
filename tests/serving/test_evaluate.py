import json

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import precision_recall_fscore_support

from cotrain.cli.evaluate import main, print_report
from cotrain.evaluation.intervals import compute_class_metrics, compute_intervals
from cotrain.evaluation.metrics import compute_confusion_matrix, compute_rates
from cotrain.types import UserError


def test_metrics_match_run_summary(get_run, tickets, capsys):
    summary = json.loads((get_run("mean") / "summary.json").read_bytes())["test"]["encoder"]
    capsys.readouterr()
    assert main([str(get_run("mean")), str(tickets), "--label", "gold", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["confusion"] == [row[:-1] for row in summary["confusion"]]
    for name in ("accuracy", "macro_f1"):
        low, high = report["intervals"][name]
        assert low < report[name] == summary[name] <= high


def test_rows_without_text_or_label_are_skipped(get_run, write_table, capsys, captured_log):
    source = write_table([["a", " Billing"], ["", "other"], ["c", ""], ["d", "urgent"]])
    assert main([str(get_run("deberta")), str(source), "--text", "0", "--label", "1"]) == 0
    output = capsys.readouterr().out
    assert "On 2 labelled rows" in output and "Confusion matrix" in output
    assert "no text or no label: 2." in captured_log.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["body", "gold"], ["a", "spam"]], "row 1 .* 'spam'"),
        ([["body", "gold"], ["a", ""]], "both a text and a label"),
        ([["body", "topic"], ["a", "other"]], "no column 'gold'"),
    ],
)
def test_file_without_usable_labels_is_refused(get_run, write_table, rows, message):
    with pytest.raises(UserError, match=message):
        main([str(get_run("deberta")), str(write_table(rows)), "--label", "gold"])


def test_report_lists_most_frequent_confusions_for_many_classes(capsys):
    classes = ["[bold]a\x1b[2J", *(f"class_{index}" for index in range(1, 77))]
    matrix = np.eye(77, 78, dtype=int) * 5 + np.eye(77, 78, -1, dtype=int)
    matrix[40, 0] = 9
    print_report(
        {
            "rows": int(matrix.sum()),
            **compute_rates(matrix),
            "intervals": compute_intervals(matrix),
            "classes": classes,
            "per_class": dict(zip(classes, compute_class_metrics(matrix), strict=True)),
            "confusion": matrix[:, :-1].tolist(),
        }
    )
    lines = capsys.readouterr().out.split("Most frequent confusions")[1].splitlines()
    confusions = [line.split() for line in lines if "class_" in line]
    assert confusions[0] == ["class_40", "[bold]a\ufffd[2J", "9"] and len(confusions) == 15


@pytest.mark.parametrize(
    "matrix",
    [[[40, 10, 0], [5, 45, 0]], [[10, 0, 0], [0, 10, 0]], [[20, 0, 0], [0, 0, 0]], [[0, 9, 0], [9, 0, 0]]],
)
def test_accuracy_interval_matches_exact_binomial_interval(matrix):
    matrix = np.array(matrix)
    actual = compute_intervals(matrix)
    exact = binomtest(int(matrix.trace()), int(matrix.sum())).proportion_ci()
    assert actual["accuracy"] == pytest.approx(exact, abs=0.015)
    assert actual["macro_f1"][1] - actual["macro_f1"][0] > 0.05


def test_intervals_are_deterministic():
    matrix = np.array([[4, 1, 0], [2, 3, 0]])
    assert compute_intervals(matrix) == compute_intervals(matrix)


def test_class_metrics_match_scikit_learn():
    y_true, y_pred = np.random.default_rng(0).integers(3, size=(2, 50))
    *actual, unseen = compute_class_metrics(compute_confusion_matrix(y_true, y_pred, 4))
    expected = np.transpose(precision_recall_fscore_support(y_true, y_pred))
    np.testing.assert_allclose(
        [[row[key] for key in ("precision", "recall", "f1", "rows")] for row in actual], expected
    )
    assert unseen == {"rows": 0, "precision": None, "recall": None, "f1": None}
