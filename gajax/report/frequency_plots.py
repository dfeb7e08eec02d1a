"""Bode and Nyquist plots of a model's frequency response, and of any measured one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.figure import Figure

from gajax.records import Floats


class Response(NamedTuple):
    """One complex quantity against frequency."""

    name: str
    frequencies: Floats
    model: NDArray[Any]
    measured_at: Floats = np.zeros(0)
    measured: NDArray[Any] = np.zeros(0, complex)


_DATA_STYLE: dict[str, Any] = {
    "marker": "o",
    "linestyle": "none",
    "markersize": 4,
    "fillstyle": "none",
}


def draw_bode(responses: Sequence[Response], frequency_name: str, figure: Figure) -> Figure:
    """Draw a Bode plot of `responses`, with the magnitude above the phase."""
    magnitude_axes, phase_axes = figure.subplots(2, sharex=True)
    for i, (name, frequencies, model, measured_at, measured) in enumerate(responses):
        color, phase = f"C{i % 10}", np.unwrap(np.angle(model))
        magnitude_axes.loglog(frequencies, np.abs(model), color=color, label=_escape_mathtext(name))
        phase_axes.semilogx(frequencies, np.degrees(phase), color=color)
        if measured.size:  # Unwrap each measured phase to the model's branch.
            model_phase = np.interp(measured_at, frequencies, phase)
            measured_phase = model_phase + np.angle(measured * np.exp(-1j * model_phase))
            magnitude_axes.plot(measured_at, np.abs(measured), color=color, **_DATA_STYLE)
            phase_axes.plot(measured_at, np.degrees(measured_phase), color=color, **_DATA_STYLE)
    magnitude_axes.set_ylabel(
        f"|{_escape_mathtext(responses[0].name)}|" if len(responses) == 1 else "magnitude"
    )
    phase_axes.set(xlabel=_escape_mathtext(frequency_name), ylabel="phase (degrees)")
    for axes in (magnitude_axes, phase_axes):
        axes.grid(which="both", alpha=0.25)
    if 1 < len(responses) <= 10:
        magnitude_axes.legend(frameon=False)
    return figure


def draw_nyquist(responses: Sequence[Response], figure: Figure) -> Figure:
    """Draw a Nyquist plot of `responses`. An impedance has its imaginary part negated."""
    axes = figure.subplots()
    is_impedance = all(
        response.measured.size and response.name.startswith("Z") for response in responses
    )
    sign = -1 if is_impedance else 1
    for i, (name, _, model, _, measured) in enumerate(responses):
        axes.plot(model.real, sign * model.imag, color=f"C{i % 10}", label=_escape_mathtext(name))
        axes.plot(measured.real, sign * measured.imag, color=f"C{i % 10}", **_DATA_STYLE)
    label_suffix = f" {_escape_mathtext(responses[0].name)}" if len(responses) == 1 else ""
    axes.set(xlabel=f"Re{label_suffix}", ylabel=f"{'−' * is_impedance}Im{label_suffix}")
    axes.set_aspect("equal", adjustable="datalim")
    axes.axhline(0, color="0.6", linewidth=0.6, zorder=0)
    axes.grid(alpha=0.25)
    if 1 < len(responses) <= 10:
        axes.legend(frameon=False)
    return figure


def _escape_mathtext(text: str) -> str:
    """Escape dollar signs in `text`, so that Matplotlib does not parse it as math."""
    return text.replace("$", r"\$")
