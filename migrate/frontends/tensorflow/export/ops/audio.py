"""The front end of TensorFlow's speech models."""

from __future__ import annotations

from typing import Any

import numpy as np

from migrate.frontends.tensorflow.export.ops.complex import fourier_matrix
from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.values import Value


@lowers("AudioSpectrogram")
def spectrogram(op: Op, samples: Value) -> Value:
    window, stride = op["window_size"], op["stride"]
    points = 1 << (window - 1).bit_length()
    starts = op.b.arange((samples.size(0) - window) // stride + 1) * stride
    frames = samples.transpose([1, 0]).gather(starts.unsqueeze(1) + np.arange(window), 1)
    hann = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(window) / window)
    matrix = fourier_matrix(points, window, points // 2 + 1) * hann[:, None]
    real, imag = frames @ matrix.real, frames @ matrix.imag
    power = real * real + imag * imag
    return power if op["magnitude_squared"] else power.apply("Sqrt")


def _mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)


def _filterbank(bins: int, rate: int, channels: int, low: float, high: float) -> np.ndarray:
    """Return weights [bins, channels] that share each bin between the two nearest triangular filters."""
    edges = _mel(low) + (_mel(high) - _mel(low)) / (channels + 1) * np.arange(channels + 2)
    per_bin = 0.5 * rate / (bins - 1)
    bank = np.zeros((bins, channels + 2))
    for index in range(int(1.5 + low / per_bin), min(int(high / per_bin), bins - 1) + 1):
        mel = _mel(index * per_bin)
        above = int(np.clip(np.searchsorted(edges, mel), 1, channels + 1))
        share = (edges[above] - mel) / (edges[above] - edges[above - 1])
        bank[index, above - 1 : above + 1] = share, 1 - share
    return bank[:, 1:-1]


@lowers("Mfcc", "The sample rate must be constant: pin it with --set.")
def cepstrum(op: Op, power: Value, rate: Value) -> Value:
    channels = op["filterbank_channel_count"]
    limits = op["lower_frequency_limit"], op["upper_frequency_limit"]
    bank = _filterbank(power.fixed(-1), rate.ints("the sample rate (pin it with --set)")[0], channels, *limits)
    cosines = np.cos(np.pi / channels * np.outer(np.arange(channels) + 0.5, np.arange(op["dct_coefficient_count"])))
    return (power.apply("Sqrt") @ bank).maximum(1e-12).apply("Log") @ (cosines * np.sqrt(2 / channels))
