"""From the stacked coordinates of a mixture's components to those of its rows.

Each component has its log weight, and then the coordinates of a row of its family.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from l2ejax.designs.linear import Coordinates
from l2ejax.execution.arrays import Arr, library
from l2ejax.models.layers import mixture_of
from l2ejax.models.space import Space


@dataclass(frozen=True, eq=False)
class ComponentDesign:
    """A model that is no mixture is its own one component."""

    coordinates: Coordinates
    """Those of one component."""
    positions: np.ndarray
    """By component, where its coordinates are among the row's. One that is fixed has −1."""
    shared: np.ndarray
    """By component, where those that are not predictors are in θ."""
    weights: slice
    """Where the coordinates of the weights are among the row's."""

    @staticmethod
    def of(row: Coordinates, shared: np.ndarray) -> "ComponentDesign":
        """From the coordinates of a mixture's row, and the places in θ of its `shared` ones."""
        space, mixture = row.shared, mixture_of(row.shared.model)
        family, count = (mixture.family, mixture.components) if mixture else (space.model, 1)
        own = Space(family, space.layout, space.fixed - {"weights"})
        first, weights = count * len(row.predictors), space.slots.get("weights")
        # A normal vector's closed forms have all of its coordinates.
        slots = (Space(family, space.layout) if family.multivariate else own).slots
        columns = [np.arange(first).reshape(-1, count).T]
        for name, slot in slots.items():
            every = np.arange(first, first + space.size)
            absent = np.full((count, slot.theta.stop - slot.theta.start), -1)
            found = space.slots.get(name)
            columns.append(every[found.theta].reshape(count, -1) if found else absent)
        positions = np.hstack(columns)
        in_theta = shared[positions[:, len(row.predictors) :].clip(first) - first]
        free = slice(first, first + (count - 1 if weights else 0))
        return ComponentDesign(Coordinates(row.predictors, own), positions, in_theta, free)

    @property
    def stacked_size(self) -> int:
        return self.positions.size + len(self.positions)

    def at(self, log_weights: Arr) -> "Chain":
        """The chain rule at these weights, whose last axis is that of the components."""
        xp, count = library(log_weights), len(self.positions)
        breaks = np.arange(self.weights.stop - self.weights.start)
        # Component j takes a share of what the earlier ones left, and so do its derivatives.
        later, weights = np.arange(count)[:, None] >= breaks, xp.exp(log_weights)
        share = weights[..., breaks] / xp.maximum(weights @ later, 1e-300)
        slopes = np.eye(count)[:, breaks] - later * share[..., None, :]
        curves = -1.0 * later * (share * (1 - share))[..., None, :]
        places = np.append(np.insert(self.positions, 0, -1, 1), self.weights.start + breaks)
        order = np.argsort(places)[np.count_nonzero(places < 0) :]
        return Chain(slopes, curves, order, self.weights.start + breaks)


class Chain(NamedTuple):
    """Array code. The leading axes of a derivative are those of the weights."""

    slopes: Arr
    """Of each log weight, in the coordinates of the weights."""
    curves: Arr
    """The same for its second derivatives, which are diagonal."""
    order: np.ndarray
    """The row's coordinates, among the stacked ones and then those of the weights."""
    breaks: np.ndarray
    """The places of the latter among the row's."""

    def vector(self, stacked: Arr) -> Arr:
        return self._columns(stacked[..., None, :])[..., 0, :]

    def matrix(self, stacked: Arr) -> Arr:
        return self._columns(self._columns(stacked).mT)

    def hessian(self, stacked: Arr, gradient: Arr) -> Arr:
        if not len(self.breaks):
            return self.matrix(stacked)
        bend = self._of_weights(gradient[..., None, :]) @ self.curves
        places = np.eye(len(self.order))
        return self.matrix(stacked) + (bend @ places[self.breaks]) * places

    def _of_weights(self, stacked: Arr) -> Arr:
        return stacked[..., :: stacked.shape[-1] // self.slopes.shape[-2]]

    def _columns(self, stacked: Arr) -> Arr:
        if len(self.breaks):
            of_weights = self._of_weights(stacked) @ self.slopes
            stacked = library(stacked).concatenate([stacked, of_weights], -1)
        return stacked[..., self.order]
