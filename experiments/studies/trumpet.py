"""An FM synthesis model fitted to 30 ms of a trumpet's A4, and written to build/trumpet-fm.wav."""

from pathlib import Path

import numpy as np
from scipy.io import wavfile

import gajax

MODEL = """
turn = 2*pi*f*(t - 1)
y = A*sin(turn + p + I1*sin(turn + p1) + I2*sin(2*turn + p2))
"""
SAMPLE_RATE = 44100
FITTED_ROWS = slice(SAMPLE_RATE, SAMPLE_RATE + 1323)
OUTPUT = Path("build") / "trumpet-fm.wav"
PUBLISHED = "none"


def load_data(data_directory):
    return gajax.read(data_directory / "sounds" / "trumpet-A4.wav")


def fit_model(data):
    return gajax.fit(MODEL, data, rows=FITTED_ROWS, bounds={"f": (200, 1000)})


def format_score(fit, data):
    waveform = fit.simulate({"t": np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE})["y"].to_numpy()
    OUTPUT.parent.mkdir(exist_ok=True)
    wavfile.write(OUTPUT, SAMPLE_RATE, waveform.astype(np.float32))
    explained_variance = 1 - fit.loss / data.numbers("y")[FITTED_ROWS].var()
    return f"{explained_variance:.1%} of the variance, at {fit.params['f']:.1f} Hz"
