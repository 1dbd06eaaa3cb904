# The public names. Type checkers read this file, and so does __init__.py.

from l2ejax import core as core
from l2ejax import datasets as datasets
from l2ejax import plots as plots
from l2ejax.criteria.adaptive import Adaptive as Adaptive
from l2ejax.criteria.dpd import DPD as DPD
from l2ejax.criteria.dpd import L2E as L2E
from l2ejax.criteria.dpd import MLE as MLE
from l2ejax.criteria.hellinger import Hellinger as Hellinger
from l2ejax.criteria.penalties import ElasticNet as ElasticNet
from l2ejax.criteria.penalties import Lasso as Lasso
from l2ejax.criteria.penalties import Ridge as Ridge
from l2ejax.criteria.trimmed import LeastQuantile as LeastQuantile
from l2ejax.criteria.trimmed import Trimmed as Trimmed
from l2ejax.errors import ExactFitWarning as ExactFitWarning
from l2ejax.errors import FitError as FitError
from l2ejax.errors import InputError as InputError
from l2ejax.fitting.decomposition import decompose as decompose
from l2ejax.fitting.many import fit_many as fit_many
from l2ejax.fitting.path import fit_path as fit_path
from l2ejax.fitting.single import fit as fit
from l2ejax.formula import fit_formula as fit_formula
from l2ejax.inference.asymptotics import asymptotic_covariance as asymptotic_covariance
from l2ejax.inference.asymptotics import efficiency as efficiency
from l2ejax.inference.asymptotics import influence as influence
from l2ejax.inputs.censored import Censored as Censored
from l2ejax.integrals.gauss_hermite import GaussHermite as GaussHermite
from l2ejax.models.base import Family as Family
from l2ejax.models.base import Model as Model
from l2ejax.models.base import Parameter as Parameter
from l2ejax.models.check import check_model as check_model
from l2ejax.models.composite.mixture import Mixture as Mixture
from l2ejax.models.composite.partial import Partial as Partial
from l2ejax.models.composite.regression import Regression as Regression
from l2ejax.models.composite.truncated import Truncated as Truncated
from l2ejax.models.composite.zero_inflated import ZeroInflated as ZeroInflated
from l2ejax.models.declared.density import Density as Density
from l2ejax.models.declared.from_numpyro import from_numpyro as from_numpyro
from l2ejax.models.families.beta import Beta as Beta
from l2ejax.models.families.binomial import Binomial as Binomial
from l2ejax.models.families.cauchy import Cauchy as Cauchy
from l2ejax.models.families.exponential import Exponential as Exponential
from l2ejax.models.families.exponential_power import ExponentialPower as ExponentialPower
from l2ejax.models.families.gamma import Gamma as Gamma
from l2ejax.models.families.geometric import Geometric as Geometric
from l2ejax.models.families.gumbel import Gumbel as Gumbel
from l2ejax.models.families.laplace import Laplace as Laplace
from l2ejax.models.families.log_normal import LogNormal as LogNormal
from l2ejax.models.families.log_series import LogSeries as LogSeries
from l2ejax.models.families.logistic import Logistic as Logistic
from l2ejax.models.families.multivariate_normal import MultivariateNormal as MultivariateNormal
from l2ejax.models.families.multivariate_student_t import (
    MultivariateStudentT as MultivariateStudentT,
)
from l2ejax.models.families.negative_binomial import NegativeBinomial as NegativeBinomial
from l2ejax.models.families.normal import Normal as Normal
from l2ejax.models.families.poisson import Poisson as Poisson
from l2ejax.models.families.student_t import StudentT as StudentT
from l2ejax.models.families.uniform import Uniform as Uniform
from l2ejax.models.families.von_mises import VonMises as VonMises
from l2ejax.models.families.weibull import Weibull as Weibull
from l2ejax.results.comparison import Comparison as Comparison
from l2ejax.results.comparison import compare as compare
from l2ejax.results.decomposition import Decomposition as Decomposition
from l2ejax.results.fit import Fit as Fit
from l2ejax.results.many import Fits as Fits
from l2ejax.results.path import Path as Path
from l2ejax.solvers.minibatch import Minibatch as Minibatch
from l2ejax.sources.chunks import Chunks as Chunks
from l2ejax.storage.fits import load as load
from l2ejax.studies.replicates import Bootstrap as Bootstrap
from l2ejax.studies.resampling import bootstrap as bootstrap
from l2ejax.studies.sampling import Contamination as Contamination
from l2ejax.studies.simulation import simulate as simulate
from l2ejax.studies.study import Study as Study

__version__: str
