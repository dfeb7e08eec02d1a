"""Other frequencies for each periodic term of a model, from a periodogram of its residuals.

A frequency has as many local minima as the data have cycles, and on uneven times no Nyquist limit
bounds them. A sampler cannot visit so many, but one Fourier transform can.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from gajax import backend
from gajax.equations.periodicity import PeriodicTerm
from gajax.equations.polynomials import contains_name
from gajax.objective import FitProblem
from gajax.objective.periodic_parameters import PeriodicTerms
from gajax.objective.reparameterization import evaluate_variable
from gajax.objective.simulation import Samples, Simulation
from gajax.records import Floats

_OVERSAMPLING = 4  # Grid points in a peak's width, and in a cycle of the highest frequency.
# Few samples cannot single out one of very many frequencies, and the time grows with the number of
# cycles: 90 years of a daily cycle take a few milliseconds.
_CYCLES_PER_SAMPLE, _MAX_CYCLES = 256, 2**15 - 1
_MAX_EXACT_WORK = 20_000  # Peaks times samples that are fitted exactly, in about the same time.
_PEAK_COUNT = 6  # Proposed for each term. With its half-period shifts, that fills the batch.
_MAX_HARMONICS = 3
_MIN_POWER_RATIO = 0.5  # A peak with less of the current one's power cannot overtake it.


class Periodogram:
    """Proposes starts for one data set, `samples`."""

    def __init__(
        self, problem: FitProblem, periodic_terms: PeriodicTerms, samples: Samples
    ) -> None:
        self.problem, self.periodic_terms, self.samples = problem, periodic_terms, samples
        self.terms = periodic_terms.find_tunable_terms()

    def compile_ahead(self) -> None:
        """Start compiling the predictions on another core."""
        values = np.zeros((len(self.problem.space), 1))
        backend.compile_ahead(
            Simulation.compute_predictions, self.problem.objective, values, self.samples
        )

    @cached_property
    def _axes(self) -> dict[str, _SampleAxis]:
        problem, weights = self.problem, self.samples.weights
        if problem.space.layout.by_experiment:  # The experiments' phases may be unrelated.
            end_row = problem.dataset.first_rows[0] + len(problem.dataset.time_series[0])
            weights = weights * (np.arange(len(weights)) < end_row)[:, None]
        axes = {}
        for name, term in self.terms.items():
            times = evaluate_variable(problem, term.variable, self.samples.table)
            axes[name] = _SampleAxis(times, weights * np.isfinite(times)[:, None])
        return axes

    def propose_starts(self, values: Floats) -> list[Floats]:
        """Return `values` with one term retuned, for each peak that might fit better."""
        predicted, space = (
            self.problem.predict_outputs(values, self.samples),
            self.periodic_terms.space,
        )
        with np.errstate(all="ignore"):
            starts = [
                x for name in self.terms for x in self._propose_frequencies(name, values, predicted)
            ]
            starts += [x for name in self.terms for x in self._exchange_harmonics(name, values)]
        return [start for start in starts if (space.project_values(start) == start).all()]

    def _propose_frequencies(
        self, name: str, values: Floats, predicted: Floats
    ) -> Iterator[Floats]:
        periodic_terms, term, axis = self.periodic_terms, self.terms[name], self._axes[name]
        frequency = periodic_terms.compute_frequency(values, term)
        if len(axis.times) < 5 or not axis.duration or not 0 < abs(frequency) < math.inf:
            return
        model = predicted[axis.rows]
        residuals = self.samples.table[axis.rows, len(self.problem.system.inputs) :] - model
        # A squared or rectified sine shows at twice its frequency.
        amplitudes, powers = axis.fit_sinusoids(model, np.array([frequency, 2 * frequency]))
        available_power = powers.max(axis=0) + axis.compute_variances(residuals)
        output = int(np.argmax(available_power / (axis.compute_variances(model) + 1e-300)))
        for harmonic in (1, 2) if powers[1, output] > powers[0, output] else (1,):
            current_amplitude = amplitudes[harmonic - 1, output]
            component = (current_amplitude * np.exp(1j * harmonic * frequency * axis.times)).real
            signal = (residuals[:, output] + component)[:, None]
            band = harmonic * self._get_band(values, name, term)
            peaks = axis.find_peaks(signal, harmonic * abs(frequency), band) * np.sign(frequency)
            for peak, fitted_amplitude in zip(
                peaks, axis.fit_sinusoids(signal, peaks)[0][:, 0], strict=True
            ):
                angle = periodic_terms.compute_angle(values, term, axis.center)
                angle += np.nan_to_num(np.angle(fitted_amplitude / current_amplitude)) / harmonic
                yield periodic_terms.set_frequency(
                    values, name, term, peak / harmonic, axis.center, angle
                )

    def _exchange_harmonics(self, name: str, values: Floats) -> Iterator[Floats]:
        """Where `name` sets several frequencies, let each term take over each other's component."""
        periodic_terms, first_term, center = (
            self.periodic_terms,
            self.terms[name],
            self._axes[name].center,
        )
        harmonics = {
            abs(periodic_terms.compute_frequency(values, term)): term
            for term in periodic_terms.terms
            if term.variable == first_term.variable
            and contains_name(term.angular_frequency, name)
            and not term.is_modulated
        }
        if len(harmonics) < 2 or not all(0 < frequency < math.inf for frequency in harmonics):
            return
        for source, target in product(list(harmonics.values())[:_MAX_HARMONICS], repeat=2):
            frequency, angle = (
                periodic_terms.compute_frequency(values, source),
                periodic_terms.compute_angle(values, source, center),
            )
            for shift in (math.pi,) if source is target else (0, math.pi):
                yield periodic_terms.set_frequency(
                    values, name, target, frequency, center, angle + shift
                )

    def _get_band(self, values: Floats, name: str, term: PeriodicTerm) -> Floats:
        """Return the range of angular frequencies within the bounds, on this side of zero."""
        space = self.periodic_terms.space
        bounds, is_positive = (
            np.array(space.params[name].limits),
            values[space.indices_by_name[name][0]] > 0,
        )
        bounds = np.maximum(bounds, 0.0) if is_positive else np.minimum(bounds, -0.0)
        is_selected = np.isin(np.arange(len(values)), space.indices_by_name[name])
        band = [
            abs(self.periodic_terms.compute_frequency(np.where(is_selected, x, values), term))
            for x in bounds
        ]
        return np.array([0, np.inf]) if np.isnan(band).any() else np.sort(band)


class _SampleAxis:
    """The scored rows along one variable, which is measured from its mean."""

    def __init__(self, times: Floats, weights: Floats) -> None:
        self.rows = np.flatnonzero(weights.any(axis=1))
        self.weights, times = weights[self.rows], times[self.rows]
        self.center = float(times.mean()) if times.size else 0.0
        self.times, intervals = times - self.center, np.diff(np.unique(times))
        self.duration = float(intervals.sum())
        if not self.duration:
            return
        self.nyquist = math.pi / float(np.median(intervals))
        cycles = min(_CYCLES_PER_SAMPLE * len(times), max(_MAX_CYCLES, len(times)))
        self.max_frequency = 2 * math.pi * cycles / self.duration
        for step in intervals.min() / np.arange(1, 9):  # Times on a lattice have a Nyquist limit.
            if np.abs(intervals / step - np.round(intervals / step)).max() < 0.01:
                self.max_frequency = min(self.max_frequency, math.pi / step)
                break

    def compute_variances(self, signals: Floats) -> Any:
        """Return the weighted variance of each column of float[rows, outputs]."""
        weights, signals = self._center_signals(signals)
        return np.sum(weights * signals**2, axis=0)

    def _center_signals(self, signals: Floats) -> tuple[Floats, Floats]:
        weights = self.weights if signals.shape == self.weights.shape else self.weights.max(axis=1)
        weights = weights.reshape(signals.shape) * np.isfinite(signals)
        weights, signals = weights / (weights.sum(axis=0) + 1e-300), np.where(weights, signals, 0)
        return weights, signals - np.sum(weights * signals, axis=0)

    def fit_sinusoids(self, signals: Floats, frequencies: Floats) -> tuple[Any, Floats]:
        """Return least-squares amplitudes, complex[frequencies, outputs], and their powers."""
        weights, signals = self._center_signals(signals)
        phasors = np.exp(-1j * np.outer(frequencies, self.times))
        mean, projection = phasors @ weights, phasors @ (weights * signals)
        variance, cross = 1 - np.abs(mean) ** 2, phasors**2 @ weights - mean**2
        determinant = variance**2 - np.abs(cross) ** 2 + 1e-12
        amplitudes = 2 * (variance * projection - cross * projection.conj()) / determinant
        return amplitudes, (amplitudes * projection.conj()).real

    def find_peaks(self, signal: Floats, current_frequency: float, band: Floats) -> Floats:
        """Return the likeliest angular frequencies of float[rows, 1], other than
        `current_frequency`.
        """
        width = 2 * math.pi / self.duration
        max_frequency = min(band[1], max(self.max_frequency, min(2 * band[0], _MAX_CYCLES * width)))
        bin_count = max(int(_OVERSAMPLING * max_frequency / width), 16)
        fft_size = 1 << (_OVERSAMPLING * bin_count).bit_length()
        weights, centered_signal = self._center_signals(signal)
        positions = (self.times - self.times.min()) / self.duration * (fft_size // _OVERSAMPLING)
        terms = (weights * centered_signal)[:, 0] / np.abs(centered_signal).max()
        gridded_signal = np.bincount(np.round(positions).astype(int), terms, fft_size)
        spectrum = np.abs(np.fft.rfft(gridded_signal.astype(np.float32))[: bin_count + 2])
        is_peak = (spectrum[1:-1] >= spectrum[:-2]) & (spectrum[1:-1] > spectrum[2:])
        bins = 1 + np.flatnonzero(is_peak)
        bins = bins[bins * width / _OVERSAMPLING >= band[0]]

        # Many aliases may be equally high, so lower frequencies are preferred.
        peak_count = int(np.clip(_MAX_EXACT_WORK // len(signal), _PEAK_COUNT, 400))
        if len(bins) > peak_count:
            bins = bins[np.argpartition(-spectrum[bins] * bins**-0.02, peak_count)[:peak_count]]
        left_height, peak_height, right_height = (spectrum[bins + offset] for offset in (-1, 0, 1))
        peaks = (
            (
                bins
                + (left_height - right_height)
                / (2 * (left_height + right_height - 2 * peak_height))
            )
            * width
            / _OVERSAMPLING
        )
        powers = self.fit_sinusoids(signal, np.append(peaks, current_frequency))[1][:, 0]
        powers = powers / self.compute_variances(signal)
        is_candidate = powers[:-1] > _MIN_POWER_RATIO * powers[-1]
        is_candidate &= np.abs(peaks - current_frequency) > width / 2
        costs = len(signal) / 2 * np.log(1.02 - powers[:-1]) + np.log1p(peaks / self.nyquist)
        return np.asarray(peaks[is_candidate][np.argsort(costs[is_candidate])[:_PEAK_COUNT]])
