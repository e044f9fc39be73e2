"""Font fallback in saved plots."""

from unittest.mock import Mock

import numpy as np
import pytest
from matplotlib.figure import Figure

from cotrain.reporting import plotting


@pytest.mark.parametrize(
    ("label", "warning_count"),
    [("é", 0), ("\N{MATHEMATICAL BOLD FRAKTUR CAPITAL A}", 0), ("\U000dfff0", 1)],
    ids=["default font", "matplotlib's STIX font", "unassigned code point"],
)
def test_saved_plot_warns_only_if_no_installed_font_has_character(monkeypatch, label, warning_count):
    def create_figure():
        figure = Figure(figsize=(1, 1))
        plotting.draw_heatmap(figure.add_subplot(), np.eye(2), ["a", label], ["a", label], (0, 1))
        return figure

    monkeypatch.setattr(plotting.log, "warning", log_warning := Mock())
    plotting.Plot("name", "title", "caption", create_figure).render_files()
    assert log_warning.call_count == warning_count
