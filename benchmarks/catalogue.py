"""Curves as a laboratory writes them, each with a design and true values."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro.distributions.constraints import positive, real

import l2ejax as l2


class Curve(NamedTuple):
    function: Callable
    """Of the array library, x and the parameters. Those with a capital letter are positive."""
    x: np.ndarray
    truth: tuple[float, ...]
    units: str
    """A letter for each parameter: `y`, `x`, `-` for none, `r` for 1/x, `s` for y/x, `l` for log x,
    and `h` for y over x to the power of the last parameter."""
    noise: Any
    """A normal's standard deviation, or "counts" or "gamma"."""

    @property
    def names(self):
        return list(inspect.signature(self.function).parameters)[2:]

    def in_units(self, x_unit, y_unit):
        """The same experiment as another laboratory would record it. Counts have no other unit."""
        y_unit = 1 if self.noise == "counts" else y_unit
        factors = {"y": y_unit, "x": x_unit, "r": 1 / x_unit, "s": y_unit / x_unit}
        factors["h"] = y_unit / x_unit ** self.truth[-1] if "h" in self.units else 1
        truth = [
            value + np.log10(x_unit) if kind == "l" else value * factors.get(kind, 1)
            for value, kind in zip(self.truth, self.units, strict=True)
        ]
        noise = self.noise if isinstance(self.noise, str) else self.noise * y_unit
        return self._replace(x=self.x * x_unit, truth=tuple(truth), noise=noise)

    def mean(self, values):
        with np.errstate(all="ignore"):
            return self.function(np, self.x, *values)

    def sample(self, rng, members, share):
        """y, and which rows are good. A gross error is one to two times the curve's range."""
        mean, shape = self.mean(self.truth), (members, len(self.x))
        good = rng.random(shape).argsort(1) >= int(share * shape[1])
        size = rng.uniform(1, 2, shape) * ~good
        if self.noise == "counts":
            return rng.poisson(mean + size * mean.max()), good
        if self.noise == "gamma":
            return rng.gamma(100, mean / 100, shape) * 5**size, good
        sign = np.where(rng.random(shape) < 0.7, 1, -1)
        return rng.normal(mean, self.noise, shape) + sign * size * np.ptp(mean), good

    @property
    def model(self):
        return _model(self.function, tuple(self.names), self.noise * isinstance(self.noise, str))


@cache
def _model(function, names, noise):
    return l2.Regression(
        {"counts": l2.Poisson(), "gamma": l2.Gamma()}.get(noise, l2.Normal()),
        link="identity",
        function=lambda p, x: function(jnp, x[0], *(p[name] for name in names)),
        parameters={name: real if name.islower() else positive for name in names},
    )


def hill(xp, x, low, high, EC, N):
    return low + (high - low) / (1 + (x / EC) ** N)


def michaelis_menten(xp, x, V, K):
    return V * x / (K + x)


def decay(xp, x, Base, Height, Rate):
    return Base + Height * xp.exp(-Rate * x)


def peak(xp, x, base, height, place, Width):
    return base + height * xp.exp(-0.5 * ((x - place) / Width) ** 2)


def two_peaks(xp, x, base, h1, p1, W1, h2, p2, W2):
    return peak(xp, x, base, h1, p1, W1) + peak(xp, x, 0, h2, p2, W2)


def log_logistic(xp, x, b, c, d, E):
    return c + (d - c) / (1 + xp.exp(b * (xp.log(x) - xp.log(E))))


def prism(xp, x, bottom, top, log_ec, slope):
    return bottom + (top - bottom) / (1 + 10 ** ((log_ec - xp.log10(x)) * slope))


def five_parameters(xp, x, low, high, EC, N, G):
    return low + (high - low) / (1 + (x / EC) ** N) ** G


def two_exponentials(xp, x, A, Fast, B, Slow):
    return A * xp.exp(-Fast * x) + B * xp.exp(-Slow * x)


def damped_wave(xp, x, base, height, Rate, Frequency, phase):
    return base + height * xp.exp(-Rate * x) * xp.cos(Frequency * x + phase)


def broken_stick(xp, x, level, before, after, knot):
    return level + before * xp.minimum(x - knot, 0) + after * xp.maximum(x - knot, 0)


def lorentzian(xp, x, base, slope, height, place, Width):
    return base + slope * x + height / (1 + ((x - place) / Width) ** 2)


def logistic(xp, x, top, middle, Width):
    return top / (1 + xp.exp((middle - x) / Width))


def gompertz(xp, x, top, B, Rate):
    return top * xp.exp(-B * xp.exp(-Rate * x))


def von_bertalanffy(xp, x, top, Rate, birth):
    return top * (1 - xp.exp(-Rate * (x - birth)))


def oral_dose(xp, x, height, Out, In):
    return height * (xp.exp(-Out * x) - xp.exp(-In * x))


def inhibition(xp, x, V, K, KI):
    return V * x / (K + x * (1 + x / KI))


def power_law(xp, x, height, power):
    return height * x**power


SERIES = np.repeat(np.geomspace(0.001, 25, 10), 3)
CONTROLLED = np.append([0, 0, 0], SERIES)
SUBSTRATE, TIME = np.repeat(np.geomspace(0.02, 3, 10), 3), np.linspace(0, 20, 40)
CHANNELS, HOURS = np.linspace(800, 900, 200), np.geomspace(0.1, 48, 36)
CURVES = {
    "Hill": Curve(hill, SERIES, (0, 1, 0.9, 1), "yyx-", 0.04),
    "Hill, with controls": Curve(hill, CONTROLLED, (5, 100, 0.05, 0.8), "yyx-", 4),
    "Hill, counts": Curve(hill, CONTROLLED, (20, 400, 0.2, 1.5), "yyx-", "counts"),
    "log-logistic, with controls": Curve(log_logistic, CONTROLLED, (2, 0.5, 8, 0.3), "-yyx", 0.3),
    "logistic in log dose": Curve(prism, SERIES, (10, 90, -1, 1.2), "yyl-", 3),
    "five parameters": Curve(
        five_parameters, SERIES.repeat(2), (0, 2, 0.1, 1.5, 0.6), "yyx--", 0.02
    ),
    "Michaelis–Menten": Curve(michaelis_menten, SUBSTRATE, (210, 0.2), "yx", 8),
    "Michaelis–Menten, gamma": Curve(michaelis_menten, SUBSTRATE, (210, 0.2), "yx", "gamma"),
    "substrate inhibition": Curve(inhibition, SUBSTRATE, (50, 0.1, 1), "yxx", 0.8),
    "logistic growth": Curve(logistic, TIME + 1990, (700, 2001, 2), "yxx", 20),
    "Gompertz": Curve(gompertz, TIME, (12, 6, 0.3), "y-r", 0.4),
    "von Bertalanffy": Curve(von_bertalanffy, TIME, (80, 0.2, -0.7), "yrx", 2.5),
    "decay": Curve(decay, TIME, (2, 30, 0.35), "yyr", 0.8),
    "decay, counts": Curve(decay, TIME, (15, 900, 0.35), "yyr", "counts"),
    "two exponentials": Curve(two_exponentials, HOURS, (8, 1.5, 3, 0.08), "yryr", 0.1),
    "two exponentials, gamma": Curve(two_exponentials, HOURS, (8, 1.5, 3, 0.08), "yryr", "gamma"),
    "oral dose": Curve(oral_dose, HOURS, (10, 0.09, 1.4), "yrr", 0.3),
    "narrow peak": Curve(peak, CHANNELS, (50, 1200, 855, 1.5), "yyxx", 10),
    "narrow peak, counts": Curve(peak, CHANNELS, (30, 300, 823, 1.2), "yyxx", "counts"),
    "two peaks": Curve(two_peaks, CHANNELS, (5, 80, 830, 2, 45, 871, 4), "yyxxyxx", 2),
    "a dip on a slope": Curve(lorentzian, CHANNELS, (-20, 0.1, -30, 862, 1.5), "ysyxx", 0.7),
    "power law": Curve(power_law, HOURS, (3, 0.7), "h-", 1),
    "power law, gamma": Curve(power_law, HOURS, (40, -1.3), "h-", "gamma"),
    "damped wave": Curve(
        damped_wave, np.linspace(0, 20, 120), (1, 5, 0.15, 2.3, 0.6), "yyrr-", 0.2
    ),
    "broken stick": Curve(broken_stick, TIME, (10, 1.5, -0.3, 7.3), "yssx", 0.3),
}
