"""Figures of several experiments."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import gajax


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (range(1, 13), [f"Subject {number}" for number in range(1, 13)]),
        ([f"wild type, plate {n}" for n in range(6)], [f"wild type, plate {n}" for n in range(6)]),
    ],
    ids=["panels", "legend"],
)
def test_every_experiment_is_labeled_within_the_canvas(labels, expected):
    data = pd.DataFrame(
        {"Subject": np.repeat(labels, 8), "t": np.tile(np.arange(8.0), len(labels))}
    )
    data["y"] = 3 * np.exp(-0.4 * data["t"]) + np.random.default_rng(0).normal(0, 0.1, len(data))
    figure = gajax.fit("y = a*exp(-r*t)", data, by="Subject", seeds=2).plot(Figure())
    FigureCanvasAgg(figure).draw()
    legends = [axes.get_legend() for axes in figure.axes if axes.get_legend()]
    texts = [axes.title for axes in figure.axes if axes.get_title()]
    texts += [text for legend in legends for text in legend.get_texts()]
    assert [text.get_text() for text in texts] == expected
    for corner in np.concatenate([text.get_window_extent().corners() for text in texts]):
        assert figure.bbox.contains(*corner)
