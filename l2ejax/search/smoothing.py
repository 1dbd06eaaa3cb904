"""Gaussian kernel estimates of a batch of samples, on nodes that integrate against their roots."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, ndtri

from l2ejax.inputs.rows import Rows
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.samples import padded_length

_REACH = 8  # bandwidths, where the root of a kernel is 1e-7 of its peak
_FARTHEST = 2.0**45
_BLOCK = 256


class Smoothed(NamedTuple):
    """Every array has a leading member axis. Lengths are in bandwidths, but for `bandwidth`."""

    bandwidth: Any
    nodes: Any
    widths: Any
    """The weights of the rule. Padding has 0."""
    density: Any


def default_bandwidth(rows: Rows) -> np.ndarray:
    """The normalised MAD times n^(−1/3), but wide enough to bridge the gaps in rounded data.

    The rows are sorted. It is 0 for a member whose values are all equal.
    """
    y, weight = rows.y, rows.weight
    total = weight.sum(1)

    def median(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
        half = weight.sum(1) / 2
        return (
            weighted_quantile(values, weight, half) - weighted_quantile(-values, weight, half)
        ) / 2

    deviation = median(np.abs(y - median(y, weight)[:, None]), weight) / ndtri(0.75)
    gaps = np.diff(y)
    # Only gaps beside the middle half count, so that outliers set no bandwidth.
    below = np.cumsum(weight, 1)[:, :-1] / total[:, None]
    steps = (gaps > 0) & (weight[:, 1:] > 0) & (np.abs(below - 0.5) <= 0.4)
    gap = weighted_quantile(gaps, steps * 1.0, steps.sum(1) / 2)
    return np.maximum(deviation * total ** (-1 / 3), np.where(steps.any(1), gap / 2, 0))


def smoothed(rows: Rows, bandwidth: np.ndarray, ends: np.ndarray, fineness: int) -> Smoothed:
    """The trapezoid rule near the sorted rows, with nodes that crowd towards the support's `ends`.

    Args:
        ends: Of shape (members, 2), and infinite where the support has none.
        fineness: The number of nodes in a bandwidth.
    """
    low, high = (ends / bandwidth[:, None]).T[..., None]
    with np.errstate(over="ignore"):
        y = np.clip(rows.y / bandwidth[:, None], -_FARTHEST, _FARTHEST)
    u, real = _lattice(np.clip(y, low, high), rows.weight > 0, fineness)
    left, right = np.exp(low - u), np.exp(u - high)
    v = u - left + right
    nodes = np.clip(v, low, high) + np.logaddexp(0, -abs(v - low)) - np.logaddexp(0, -abs(v - high))
    slope = expit(v - low) * expit(high - v) * -np.expm1(low - high) * (1 + left + right)
    widths = slope * (real & (low < nodes) & (nodes < high)) / fineness
    density = np.array([_density(*member) for member in zip(nodes, y, rows.weight, strict=True)])
    return Smoothed(bandwidth, nodes, widths, density)


def _lattice(y: np.ndarray, real: np.ndarray, fineness: int) -> tuple[np.ndarray, np.ndarray]:
    """The multiples of 1/`fineness` within reach of any row, padded, and which are not padding."""
    reach, nearest = _REACH * fineness, np.round(y * fineness)
    new = np.minimum(np.diff(nearest, prepend=-np.inf), 2 * reach + 1) * real
    through = np.cumsum(new, 1)
    position = np.arange(padded_length(int(through.max())))
    used = position < through[:, -1:]
    offset = np.zeros(used.shape)
    offset[used] = np.repeat(nearest + reach + 1 - through, new.astype(int).ravel())
    return np.where(used, offset + position, nearest[:, :1]) / fineness, used


def kernels(nodes: np.ndarray, y: np.ndarray, weight: np.ndarray) -> Iterator[tuple[Any, ...]]:
    """For a few of a member's sorted rows at a time: the nodes in reach, kernels and weights.

    A kernel is one copy's share of ĝ.
    """
    height = 1 / (math.sqrt(2 * math.pi) * weight.sum())
    for first in range(0, len(y), _BLOCK):
        own = y[first : first + _BLOCK, None]
        near = np.flatnonzero((own.min() - 2 * _REACH < nodes) & (nodes < own.max() + 2 * _REACH))
        yield near, height * np.exp(-0.5 * (nodes[near] - own) ** 2), weight[first : first + _BLOCK]


def _density(nodes: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    density = np.zeros(len(nodes))
    for near, values, own in kernels(nodes, y, weight):
        density[near] += own @ values
    return density
