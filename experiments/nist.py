"""NIST's 27 nonlinear regression problems, read directly from the public files."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

_EXPONENTIALS = "b1*exp(-b2*x) + b3*exp(-b4*x) + b5*exp(-b6*x)"
_PEAKS = "b1*exp(-b2*x) + b3*exp(-(x-b4)^2/b5^2) + b6*exp(-(x-b7)^2/b8^2)"
_CUBICS = "(b1 + b2*x + b3*x^2 + b4*x^3)/(1 + b5*x + b6*x^2 + b7*x^3)"
EQUATIONS = {
    "Bennett5": "b1*(b2 + x)^(-1/b3)",
    "BoxBOD": "b1*(1 - exp(-b2*x))",
    "Chwirut1": "exp(-b1*x)/(b2 + b3*x)",
    "Chwirut2": "exp(-b1*x)/(b2 + b3*x)",
    "DanWood": "b1*x^b2",
    "ENSO": "b1 + b2*cos(2*pi*x/12) + b3*sin(2*pi*x/12) + b5*cos(2*pi*x/b4) + b6*sin(2*pi*x/b4)"
    " + b8*cos(2*pi*x/b7) + b9*sin(2*pi*x/b7)",
    "Eckerle4": "(b1/b2)*exp(-0.5*((x - b3)/b2)^2)",
    "Gauss1": _PEAKS,
    "Gauss2": _PEAKS,
    "Gauss3": _PEAKS,
    "Hahn1": _CUBICS,
    "Kirby2": "(b1 + b2*x + b3*x^2)/(1 + b4*x + b5*x^2)",
    "Lanczos1": _EXPONENTIALS,
    "Lanczos2": _EXPONENTIALS,
    "Lanczos3": _EXPONENTIALS,
    "MGH09": "b1*(x^2 + x*b2)/(x^2 + x*b3 + b4)",
    "MGH10": "b1*exp(b2/(x + b3))",
    "MGH17": "b1 + b2*exp(-x*b4) + b3*exp(-x*b5)",
    "Misra1a": "b1*(1 - exp(-b2*x))",
    "Misra1b": "b1*(1 - (1 + b2*x/2)^(-2))",
    "Misra1c": "b1*(1 - (1 + 2*b2*x)^(-0.5))",
    "Misra1d": "b1*b2*x*(1 + b2*x)^(-1)",
    "Nelson": "b1 - b2*x1*exp(-b3*x2)",
    "Rat42": "b1/(1 + exp(b2 - b3*x))",
    "Rat43": "b1/(1 + exp(b2 - b3*x))^(1/b4)",
    "Roszman1": "b1 - b2*x - atan(b3/(x - b4))/pi",
    "Thurber": _CUBICS,
}
FIXED_UNITS = ("ENSO", "Nelson", "Roszman1")  # Their equations contain a constant with a unit.


class Problem(NamedTuple):
    equation: str
    data: dict[str, np.ndarray]
    params: dict[str, float]  # Certified values, as are the next two fields.
    deviations: dict[str, float]
    sum_of_squares: float

    def is_solved(self, loss: float, y_unit: float = 1.0) -> bool:
        """Return whether the MSE `loss` gives the certified sum of squares, to 1e-6."""
        sum_of_squares = loss * len(self.data["y"]) / y_unit**2
        return sum_of_squares < max(self.sum_of_squares * (1 + 1e-6), 1e-20)


def load_problem(directory: Path, name: str) -> Problem:
    """Load `name`.dat from `directory`. For Nelson, y is the logarithm that its equation models."""
    path = directory / f"{name}.dat"
    text = path.read_text()
    y, *xs = np.loadtxt(path, skiprows=60).T
    data = {"y": y, "x": xs[0]} if len(xs) == 1 else {"y": np.log(y), "x1": xs[0], "x2": xs[1]}
    rows = re.findall(r"^\s*(b\d)\s*=\s*\S+\s+\S+\s+(\S+)\s+(\S+)\s*$", text, re.MULTILINE)
    return Problem(
        f"y = {EQUATIONS[name]}",
        data,
        {key: float(value) for key, value, _ in rows},
        {key: float(deviation) for key, _, deviation in rows},
        float(text.split("Residual Sum of Squares:")[1].split()[0]),
    )
