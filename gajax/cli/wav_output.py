"""Writing a simulation as a WAV file."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
lazy from scipy.io import wavfile

from gajax.data import Table
from gajax.records import Floats
from gajax.storage.atomic import WAV_SIGNATURE, open_atomic
lazy from gajax.result.fit import Fit
lazy from gajax.result.simulate import create_simulation_problem

_FULL_SCALE = 2**15
_MAX_SAMPLE_RATE = 10**8


def infer_sample_rate(fit: Fit, data: Sequence[Table], settings: dict[str, Any]) -> int:
    """Return the sample rate of `data` in Hz, from the time column or else from `dt`."""
    options = {name: value for name, value in settings.items() if name != "warmup"}
    problem = create_simulation_problem(fit.problem, data, **options)  # type: ignore[arg-type]
    table = problem.dataset.tables[0]
    intervals = np.array([problem.setup.dt or np.nan])
    if "t" in table.names:
        unit = (table.unit("t") or "s").lower().split()[0]
        intervals = np.diff(table.numbers("t")) if unit in ("s", "sec", "seconds") else np.zeros(0)
    if not (intervals.size and intervals.min() > 0 and np.ptp(intervals) < intervals.mean()):
        raise ValueError(
            "The WAV sample rate requires a uniformly sampled time column in seconds, and the "
            "data has none. Specify --rate."
        )
    return round(1 / intervals.mean())


def write_wav(outputs: Floats, rate: int, target: str) -> None:
    """Write `outputs` as 16-bit audio, a channel per output. ±1 is full scale, as in reading."""
    if not 1 <= rate <= _MAX_SAMPLE_RATE:
        raise ValueError(
            f"A sample rate of {rate} Hz is invalid for a WAV file. Specify --rate, such as 8000."
        )
    if not np.isfinite(outputs).all():
        raise ValueError(
            "The simulation has NaNs or overflows, which a WAV file cannot store. Use --out with "
            "a .csv file to locate them."
        )
    if (peak := np.abs(outputs).max()) > 1:
        warnings.warn(f"The sound is divided by {peak:.4g}, so as not to clip.", stacklevel=1)
    samples = np.minimum(np.round(outputs / max(peak, 1) * _FULL_SCALE), _FULL_SCALE - 1)
    wavfile.write(buffer := io.BytesIO(), rate, samples.astype(np.int16))
    chunks = buffer.getvalue()[8:] + WAV_SIGNATURE
    with open_atomic(target) as stream:
        stream.write(b"RIFF" + len(chunks).to_bytes(4, "little") + chunks)
