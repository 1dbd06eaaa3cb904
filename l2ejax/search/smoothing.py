"""Gaussian kernel estimates of a batch of samples, on nodes that integrate against their roots."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import expit, ndtri

from l2ejax.inputs.rows import Rows, bucket
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.tiles import tiled

_REACH = 8  # bandwidths, where the root of a kernel is 1e-7 of its peak
_FARTHEST = 2.0**45
_BLOCK_NUMBERS = 2**18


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
    y, _, weight = rows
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
    member, length = (y, rows.weight), nodes.shape[1]
    density = tiled(_density, None, None, member, nodes[:, None], rows=8 * length, width=1)[:, 0]
    return Smoothed(bandwidth, nodes, widths, density)


def _lattice(y: np.ndarray, real: np.ndarray, fineness: int) -> tuple[np.ndarray, np.ndarray]:
    """The multiples of 1/`fineness` within reach of any row, padded, and which are not padding."""
    reach, nearest = _REACH * fineness, np.round(y * fineness)
    new = np.minimum(np.diff(nearest, prepend=-np.inf), 2 * reach + 1) * real
    through = np.cumsum(new, 1)
    position = np.arange(bucket(max(int(through.max()), 128)))
    used = position < through[:, -1:]
    offset = np.zeros(used.shape)
    offset[used] = np.repeat(nearest + reach + 1 - through, new.astype(int).ravel())
    return np.where(used, offset + position, nearest[:, :1]) / fineness, used


def over_kernels(
    function: Callable[[Array, Array], Any], nodes: Array, y: Array, weight: Array
) -> Any:
    """Stack `function(kernels, weights)` over blocks of rows. A kernel is one copy's share of ĝ."""
    size = math.gcd(max(_BLOCK_NUMBERS // len(nodes), 1), len(y))
    height = 1 / (math.sqrt(2 * math.pi) * weight.sum())

    def block(rows: tuple[Array, Array]) -> Any:
        return function(height * jnp.exp(-0.5 * (nodes - rows[0][:, None]) ** 2), rows[1])

    return jax.lax.map(block, (y.reshape(-1, size), weight.reshape(-1, size)))


def _density(static: None, shared: None, member: tuple[Array, Array], nodes: Array) -> Array:
    return over_kernels(lambda kernels, weight: weight @ kernels, nodes[0], *member).sum(0)[None]
