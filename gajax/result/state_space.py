"""SciPy state-space models, with poles and zeros computed without polynomials."""

import operator
from collections.abc import Callable, Mapping
from functools import partialmethod
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, signal

from gajax.records import Floats


class LinearModel:
    """The attributes and methods that `Fit.linearize` adds to a `scipy.signal.StateSpace`.

    Attributes:
        input_names, output_names: The names of the columns of B and the rows of C.
        operating_point: The value of each variable, from which deviations are measured.
        dead_times: Each input's delay, where the matrices omit one.
    """

    A: Floats
    B: Floats
    C: Floats
    D: Floats
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    operating_point: Mapping[str, float]
    dead_times: Mapping[str, float]

    @property
    def poles(self) -> NDArray[Any]:
        """The eigenvalues of A."""
        return np.linalg.eigvals(self.A)

    @property
    def zeros(self) -> NDArray[Any]:
        """The transmission zeros, for as many inputs as outputs."""
        if len(self.C) != self.B.shape[1]:
            raise ValueError(
                f"Zeros require as many inputs as outputs, and the model has {self.input_names} "
                f"and {self.output_names}. Select one input-output channel of to_control(), as in "
                "[0, 0]."
            )
        pencil = balance_system_matrix(self.A, self.B, self.C, self.D)
        state_selector = np.diag(np.arange(len(pencil)) < len(self.A)).astype(float)
        alphas, betas = linalg.eigvals(pencil, state_selector, homogeneous_eigvals=True)
        is_finite = np.abs(betas) * np.abs(pencil).max() * 1e8 > np.abs(alphas)
        return np.real_if_close(alphas[is_finite] / betas[is_finite])

    def response(self, frequencies: Any) -> NDArray[np.complex128]:
        """Return complex[frequencies, outputs, inputs], with dead times.

        `frequencies` are in cycles per unit of time.
        """
        s = 2j * np.pi * np.ravel(frequencies)[:, None, None]
        dt = getattr(self, "dt", None)
        characteristic_matrix = (s if dt is None else np.exp(s * dt)) * np.eye(len(self.A)) - self.A
        delays = np.array([self.dead_times.get(name, 0.0) for name in self.input_names])
        return (self.C @ np.linalg.solve(characteristic_matrix, self.B[None]) + self.D) * np.exp(
            -s * delays
        )

    def _combine(self, operation: Callable[[Any, Any], Any], other: Any) -> Any:
        """Apply a SciPy operator, which requires two plain `StateSpace`s of one class."""
        return operation(_to_scipy_model(self), _to_scipy_model(other))

    __add__ = partialmethod(_combine, operator.add)
    __sub__ = partialmethod(_combine, operator.sub)
    __mul__ = partialmethod(_combine, operator.mul)
    __radd__ = partialmethod(_combine, lambda model, other: other + model)
    __rsub__ = partialmethod(_combine, lambda model, other: other - model)
    __rmul__ = partialmethod(_combine, lambda model, other: other * model)

    def to_control(self) -> Any:
        """Return the model as a `control.StateSpace`, from the package python-control."""
        step = getattr(self, "dt", None) or 0
        return import_module("control").ss(self.A, self.B, self.C, self.D, step)


def _to_scipy_model(model: Any) -> Any:
    if not isinstance(model, LinearModel):
        return model
    options = {"dt": dt} if (dt := getattr(model, "dt", None)) else {}
    return signal.StateSpace(model.A, model.B, model.C, model.D, **options)


# SciPy does not name the two classes that `StateSpace` makes.
_Continuous: Any = type(signal.StateSpace(*np.ones((4, 1, 1))))
_Discrete: Any = type(signal.StateSpace(*np.ones((4, 1, 1)), dt=1))


class ContinuousModel(LinearModel, _Continuous):  # type: ignore[misc]
    """dx/dt = A x + B u, and y = C x + D u."""


class DiscreteModel(LinearModel, _Discrete):  # type: ignore[misc]
    """x[k+1] = A x[k] + B u[k], and y[k] = C x[k] + D u[k]."""


def balance_system_matrix(a: Floats, b: Floats, c: Floats, d: Floats) -> Floats:
    """Return [[A, B], [C, D]], padded to be square and scaled to equalize its entries."""
    matrix_size = len(a) + max(d.shape)
    system_matrix = np.zeros((matrix_size, matrix_size))
    system_matrix[: len(a) + len(d), : len(a) + d.shape[1]] = np.block([[a, b], [c, d]])
    # The units of inputs and outputs must not decide what counts as zero.
    state_scale = np.abs(a).max(initial=0) or 1.0
    for block in (system_matrix[len(a) :].T, system_matrix[:, len(a) :]):
        magnitudes = np.abs(block).max(axis=0, initial=0)
        block *= state_scale / np.where(magnitudes > 0, magnitudes, state_scale)
    return np.asarray(linalg.matrix_balance(system_matrix, permute=False)[0], float)


def remove_unobservable_states(a: Floats, b: Floats, c: Floats) -> tuple[Floats, Floats, Floats]:
    """Return (A, B, C) of the observable subsystem."""
    system_matrix = np.zeros((len(a) + 1,) * 2)
    system_matrix[:-1, :-1], system_matrix[:-1, -1], system_matrix[-1, :-1] = (
        a,
        np.abs(b).sum(1),
        np.abs(c).sum(0),
    )
    scales = linalg.matrix_balance(system_matrix, permute=False, separate=True)[1][0][:-1]
    a, b, c = a * scales / scales[:, None], b / scales[:, None], c * scales
    basis, queue = np.zeros((0, len(a))), list(c)
    for row in queue:
        orthogonal = row - row @ basis.T @ basis
        orthogonal -= orthogonal @ basis.T @ basis
        if np.linalg.norm(orthogonal) > 1e-11 * np.linalg.norm(row):
            basis = np.vstack([basis, orthogonal / np.linalg.norm(orthogonal)])
            queue.append(basis[-1] @ a)
    a, b, c = basis @ a @ basis.T, basis @ b, c @ basis.T
    if c.shape == a.shape and np.linalg.matrix_rank(c) == len(c):  # The outputs can be the states.
        return c @ a @ np.linalg.inv(c), c @ b, np.eye(len(c))
    return a, b, c


def compute_pade_matrices(delay: float, order: int) -> tuple[Floats, Floats, Floats, Floats]:
    """Return (A, B, C, D) of the Padé approximation of `delay`, of the given `order`."""
    terms = np.cumprod([1.0, *((order - i) / ((2 * order - i) * (i + 1)) for i in range(order))])
    a, b, c, d = signal.tf2ss((terms * (-1.0) ** np.arange(order + 1))[::-1], terms[::-1])
    return a / delay, b / delay, c, d
