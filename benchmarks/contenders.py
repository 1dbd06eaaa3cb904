"""One adapter for each contender: arrays in, a NumPy estimate out. A string is R code."""

import numpy as np

import l2ejax as l2


def _ready(fit, *names):
    """The estimates, once their errors too are in hand."""
    assert all(np.isfinite(fit.stderr[name]).mean() > 0.99 for name in names)
    return np.hstack([fit.params[name] for name in names])


def regression(y, X, **options):
    return _ready(l2.fit(l2.Regression(l2.Normal()), y, X, **options), "coef")


def lts(y, X):
    return regression(y, X, criterion=l2.Trimmed())


def _log_normal(params, y, x=None):
    import jax.numpy as jnp

    mean = params["loc"] if x is None else params["loc"] + x @ params["coef"]
    return -0.5 * ((y - mean) / params["scale"]) ** 2 - jnp.log(
        params["scale"] * np.sqrt(2 * np.pi)
    )


def _log_normal_integral(params, alpha):
    import jax.numpy as jnp

    return -alpha * jnp.log(params["scale"] * np.sqrt(2 * np.pi)) - 0.5 * jnp.log1p(alpha)


def own_density(y, X=None, log_integral=_log_normal_integral):
    from numpyro.distributions import constraints

    parameters = {"loc": constraints.real, "scale": constraints.positive}
    if X is not None:
        parameters["coef"] = constraints.real, X.shape[1]
    fit = l2.fit(l2.Density(_log_normal, parameters, log_integral=log_integral), y, X)
    return _ready(fit, "loc", "scale") if X is None else _ready(fit, "coef")


def automatic_integral(y):
    return own_density(y, log_integral=None)


def normal(y):
    return _ready(l2.fit(l2.Normal(), y), "loc", "scale")


def multivariate(y, **options):
    return _ready(l2.fit(l2.MultivariateNormal(), y, **options), "loc")


def mcd(y):
    return multivariate(y, criterion=l2.Trimmed())


def mixture(y):
    return _ready(l2.fit(l2.Mixture(l2.Normal(), 3), y), "loc")


def many_components(y):
    return _ready(l2.fit(l2.Mixture(l2.Normal(), 20), y), "loc")


def poisson(y, X):
    return _ready(l2.fit(l2.Regression(l2.Poisson()), y, X), "coef")


def many_normals(y, **options):
    fits = l2.fit_many(l2.Normal(), y, criterion=l2.L2E(), **options)
    return np.nanmean(_ready(fits, "loc", "scale").reshape(2, -1), axis=1)


def many_normals_once(y):
    return many_normals(y, restarts=1)


def many_regressions(y, X):
    return np.nanmean(_ready(l2.fit_many(l2.Regression(l2.Normal()), y, X), "coef"), axis=0)


def streamed(y, X):
    """A hundred times these rows, with fresh noise in each copy."""

    def blocks():
        rng = np.random.default_rng(1)
        for _ in range(100):
            for rows in np.array_split(np.arange(len(y)), 10):
                part = slice(rows[0], rows[-1] + 1)
                yield y[part] + rng.standard_normal(len(rows)), X[part]

    fit = l2.fit(l2.Regression(l2.Normal()), l2.Chunks(blocks))
    print(f"{fit.source.passes} passes")
    return _ready(fit, "coef")


# Peers


def lstsq(y, X):
    return np.linalg.lstsq(X, y)[0]


def lstsq_with_constant(y, X):
    return lstsq(y, np.column_stack([np.ones(len(X)), X]))[1:]


def median_and_mad(y):
    from scipy.stats import median_abs_deviation

    return np.array([np.median(y), median_abs_deviation(y, scale="normal")])


def scipy_loop(y):
    from scipy.optimize import minimize

    def l2e(theta, sample):
        scale = np.exp(theta[1])
        bell = np.exp(-0.5 * ((sample - theta[0]) / scale) ** 2).mean()
        return (0.5 - np.sqrt(2) * bell) / (scale * np.sqrt(np.pi))

    found = np.array([minimize(l2e, [np.median(s), np.log(s.std())], (s,)).x for s in y])
    return np.array([found[:, 0].mean(), np.exp(found[:, 1]).mean()])


def rlm(y, X):
    import statsmodels.api as sm

    return sm.RLM(y, sm.add_constant(X)).fit().params[1:]


def rlm_loop(y, X):
    return np.mean([rlm(*sample) for sample in zip(y, X, strict=True)], axis=0)


def glm(y, X):
    import statsmodels.api as sm

    return sm.GLM(y, sm.add_constant(X), sm.families.Poisson()).fit().params[1:]


def huber(y, X):
    from sklearn.linear_model import HuberRegressor

    return HuberRegressor().fit(X, y).coef_


def min_cov_det(y):
    from sklearn.covariance import MinCovDet

    return MinCovDet(random_state=0).fit(y).location_


def gaussian_mixture(y, components=3, **options):
    from sklearn.mixture import GaussianMixture

    fitted = GaussianMixture(components, random_state=0, **options).fit(y[:, None])
    return np.sort(fitted.means_.ravel())


def gaussian_mixtures(y):
    return gaussian_mixture(y, 20, n_init=10)


cov_mcd = "covMcd(y)$center"
lmrob = "coef(lmrob(y ~ X))[-1]"
lts_reg = "coef(ltsReg(X, y, mcd = FALSE))[-1]"
lmrob_loop = "rowMeans(sapply(seq_len(nrow(y)), function(i) coef(lmrob(y[i, ] ~ X[i, , ]))[-1]))"


def read(y, X):
    """Not an estimator: the least that any must do."""
    return (np.ones(len(X)) @ X) * np.nan
