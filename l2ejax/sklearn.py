"""scikit-learn estimators over `l2ejax.fit`. Each keeps the whole `Fit` as `result_`."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import chdtri, logsumexp, softmax

import l2ejax as l2
from l2ejax.errors import InputError
from l2ejax.inputs.tables import aligned, as_numbers, outline

try:
    from sklearn.base import BaseEstimator, DensityMixin, OutlierMixin, RegressorMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "l2ejax.sklearn needs scikit-learn 1.6 or later. "
        'In a clone of l2ejax, run: pip install ".[sklearn]"'
    ) from error

__all__ = ["RobustCovariance", "RobustMixture", "RobustRegressor"]


@dataclass(eq=False, repr=False, kw_only=True)
class _Robust(BaseEstimator):
    """What the estimators share: their options become one call of `fit`."""

    alpha: float | None = None
    criterion: Any = None
    restarts: int | None = None
    random_state: Any = 0

    def _fit(
        self, model: Any, y: Any, X: Any, sample_weight: Any, penalty: Any = None
    ) -> dict[str, Any]:
        if self.alpha is not None and self.criterion is not None:
            raise InputError("`alpha` is short for `criterion=DPD(alpha)`. Give only one of them.")
        if sample_weight is not None and not as_numbers(sample_weight, "sample_weight").any():
            raise InputError("`sample_weight` is zero in every row, so there is nothing to fit.")
        self.result_ = l2.fit(
            model,
            y,
            X,
            criterion=self.criterion if self.alpha is None else l2.DPD(self.alpha),
            penalty=penalty,
            sample_weight=sample_weight,
            weight_kind="frequency",
            restarts=self.restarts,
            seed=self._seed(),
        )
        self.converged_ = bool(self.result_.converged)
        return self.result_.params

    def _seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    def _training(self, X: Any, **given: Any) -> Any:
        """scikit-learn's own check of the arrays, after ours of the indexes that it would drop."""
        indexed = {name: outline(v) for name, v in {"X": X, **given}.items() if hasattr(v, "iloc")}
        if len({len(table.values) for table in indexed.values()}) == 1:
            aligned(indexed)
        target = {"y": given["y"], "y_numeric": True} if "y" in given else {}
        return validate_data(self, X, **target, ensure_min_samples=2)

    def _named(self, X: np.ndarray) -> Any:
        """`X` with the column names that scikit-learn took from it."""
        names = getattr(self, "feature_names_in_", None)
        return X if names is None else dict(zip(names, X.T, strict=True))

    @property
    def _result(self) -> Any:
        check_is_fitted(self, "result_")
        return self.result_

    def _new(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "result_")
        return validate_data(self, X, reset=False, dtype=np.float64)


@dataclass(eq=False, repr=False, kw_only=True)
class RobustRegressor(RegressorMixin, _Robust):
    """Linear or generalised linear regression that resists outliers in both y and X.

    Args:
        alpha: The power of the density power divergence. `None` chooses it from the data.
        criterion: Any criterion of `fit`, in place of `alpha`.
        penalty: `Lasso()`, `Ridge()` or `ElasticNet()`. `result_.penalty` has a chosen strength.
        family: The distribution of y. `None` is `Normal()`.
        link: As in `Regression`.
        fit_intercept: Whether the linear predictor has a constant term.
        restarts: As in `fit`.
        random_state: Seeds the restarts.

    Attributes:
        coef_ (np.ndarray): The coefficients.
        intercept_ (float): The constant term, or 0.
        result_ (Fit): The errors, intervals, weights and summary.

    Examples:
        >>> from l2ejax.sklearn import RobustRegressor
        >>> heat, light = l2.datasets.load("stars").values()
        >>> RobustRegressor().fit(heat[:, None], light).coef_.round()
        array([3.])
    """

    penalty: Any = None
    family: Any = None
    link: str | None = None
    fit_intercept: bool = True

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. The weights are frequencies."""
        X, y = self._training(X, y=y, sample_weight=sample_weight)
        family = l2.Normal() if self.family is None else self.family
        model = l2.Regression(family, self.link, bool(self.fit_intercept))
        params = self._fit(model, y, self._named(X), sample_weight, self.penalty)
        self.coef_ = np.array(params["coef"])
        self.intercept_ = float(params.get("intercept", 0.0))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The fitted mean of y for each row."""
        X = self._new(X)
        return self.result_.predict(X)

    @property
    def scale_(self) -> float:
        """The scale of the residuals, if the family has one."""
        if "scale" not in self._result.params:
            raise AttributeError("This family has no scale. See `result_.params`.")
        return float(self.result_.params["scale"])

    @property
    def outliers_(self) -> np.ndarray:
        """Which training rows lie outside the central 99% of the fitted distribution."""
        return self._result.outliers()


@dataclass(eq=False, repr=False, kw_only=True)
class RobustCovariance(OutlierMixin, _Robust):
    """The location and covariance of the bulk of the rows, and a detector of the rest.

    Args:
        alpha: The power of the density power divergence. `None` chooses it from the data.
        criterion: Any criterion of `fit`, in place of `alpha`. `Trimmed()` gives the MCD.
        level: A row is an outlier beyond the fitted normal's ellipsoid of this probability.
        contamination: If given, the ellipsoid instead leaves out this share of the training rows.
        restarts: As in `fit`.
        random_state: Seeds the restarts.

    Attributes:
        location_ (np.ndarray): The centre.
        covariance_ (np.ndarray): The covariance matrix.
        offset_ (float): The value of `score_samples` on the ellipsoid.
        result_ (Fit): The errors, intervals, weights and summary.

    Examples:
        >>> from l2ejax.sklearn import RobustCovariance
        >>> X = np.column_stack([*l2.datasets.load("stars").values()])
        >>> RobustCovariance().fit(X).predict([[4.4, 5.0], [3.5, 6.0]])
        array([ 1, -1])
    """

    level: float = 0.99
    contamination: float | None = None

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model. `y` is ignored, and the weights are frequencies."""
        if not 0 < self.level < 1:
            raise InputError(f"`level` must lie between 0 and 1, not {self.level!r}.")
        if self.contamination is not None and not 0 < self.contamination <= 0.5:
            raise InputError(f"`contamination` must lie in (0, 0.5], not {self.contamination!r}.")
        X = self._training(X, sample_weight=sample_weight)
        params = self._fit(l2.MultivariateNormal(), self._named(X), None, sample_weight)
        self.location_, self.covariance_ = np.array(params["loc"]), np.array(params["cov"])
        if self.contamination is None:
            self.offset_ = -float(chdtri(X.shape[1], 1 - self.level))
        else:
            distance = _distance(X, self.location_, self._matrix)
            share = 1 - self.contamination
            self.offset_ = -float(
                np.quantile(distance, share, method="inverted_cdf", weights=sample_weight)
            )
        return self

    @property
    def _matrix(self) -> np.ndarray:
        """`covariance_`, or just short of it where an exact fit makes that singular."""
        exact = self._result.status == "exact_fit"
        return self.result_._working_params["cov"] if exact else self.covariance_

    @property
    def precision_(self) -> np.ndarray:
        """The inverse of `covariance_`."""
        return np.linalg.inv(self._matrix)

    def mahalanobis(self, X: Any) -> np.ndarray:
        """Each row's squared Mahalanobis distance."""
        return _distance(self._new(X), self.location_, self._matrix)

    def score_samples(self, X: Any) -> np.ndarray:
        """The negative of `mahalanobis`: the lower, the more abnormal."""
        return -self.mahalanobis(X)

    def decision_function(self, X: Any) -> np.ndarray:
        """`score_samples` less `offset_`, which is negative for outliers."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """1 for an ordinary row and −1 for an outlier."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def score(self, X: Any, y: Any = None) -> float:
        """The median log density of the rows, which their outliers do not sway."""
        return float(np.median(_log_normal(self._new(X), self.location_, self._matrix)))


@dataclass(eq=False, repr=False)
class RobustMixture(DensityMixin, _Robust):
    """A mixture of normals with full covariances, which outliers neither join nor stretch.

    Args:
        n_components: The number of normals.
        alpha: The power of the density power divergence. `None` chooses it from the data.
        criterion: Any criterion of `fit`, in place of `alpha`.
        restarts: As in `fit`.
        random_state: Seeds the restarts and `sample`.

    Attributes:
        weights_ (np.ndarray): The components' shares, (k,).
        means_ (np.ndarray): Their means, (k, d).
        covariances_ (np.ndarray): Their covariances, (k, d, d).
        result_ (Fit): The errors, intervals, row weights and summary.

    Examples:
        >>> from l2ejax.sklearn import RobustMixture
        >>> X = np.column_stack([*l2.datasets.load("faithful").values()])
        >>> RobustMixture(2).fit(X).weights_.round(1)
        array([0.4, 0.6])
    """

    n_components: int = 1

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model. `y` is ignored, and the weights are frequencies."""
        X = self._training(X, sample_weight=sample_weight)
        count, width = self.n_components, X.shape[1]
        model: l2.Model = l2.MultivariateNormal()
        if count != 1:
            model = l2.Mixture(l2.Normal() if width == 1 else model, count)
        params = self._fit(model, self._named(X), None, sample_weight)
        covariances = params["cov"] if "cov" in params else params["scale"] ** 2
        self.weights_ = np.array(params.get("weights", [1.0]))
        self.means_ = np.array(params["loc"]).reshape(count, width)
        self.covariances_ = np.array(covariances).reshape(count, width, width)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit the model, and give each row's most probable component."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable component. An outlier has one too: see `outliers_`."""
        return self._log_joint(X).argmax(axis=1)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each row's probability of coming from each component."""
        return softmax(self._log_joint(X), axis=1)

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log density."""
        return logsumexp(self._log_joint(X), axis=1)

    def score(self, X: Any, y: Any = None) -> float:
        """The median log density of the rows, which their outliers do not sway."""
        return float(np.median(self.score_samples(X)))

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Random rows, and the component of each."""
        check_is_fitted(self, "result_")
        rng = np.random.default_rng(self._seed())
        labels = rng.choice(len(self.weights_), n_samples, p=self.weights_)
        noise = rng.standard_normal((n_samples, self.n_features_in_, 1))
        roots = np.linalg.cholesky(self.covariances_)
        return self.means_[labels] + (roots[labels] @ noise)[..., 0], labels

    @property
    def outliers_(self) -> np.ndarray:
        """Which training rows lie outside the densest 99% of the fitted mixture."""
        return self._result.outliers()

    def _log_joint(self, X: Any) -> np.ndarray:
        X = self._new(X)
        parts = [_log_normal(X, *pair) for pair in zip(self.means_, self.covariances_, strict=True)]
        return np.column_stack(parts) + np.log(self.weights_)


def _distance(X: np.ndarray, mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Squared Mahalanobis distances, which stay finite for the farthest rows."""
    with np.errstate(over="ignore"):
        z = solve_triangular(np.linalg.cholesky(covariance), (X - mean).T, lower=True)
        return np.fmin((z * z).sum(axis=0), 1e300)


def _log_normal(X: np.ndarray, mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    return -0.5 * (_distance(X, mean, covariance) + np.linalg.slogdet(2 * np.pi * covariance)[1])
