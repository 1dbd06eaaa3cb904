# The public names. Type checkers read this file, and so does __init__.py.

from . import core as core
from . import datasets as datasets
from . import plots as plots
from .criteria.adaptive import Adaptive as Adaptive
from .criteria.dpd import DPD as DPD
from .criteria.dpd import L2E as L2E
from .criteria.dpd import MLE as MLE
from .criteria.hellinger import Hellinger as Hellinger
from .criteria.penalties import ElasticNet as ElasticNet
from .criteria.penalties import Lasso as Lasso
from .criteria.penalties import Ridge as Ridge
from .criteria.trimmed import LeastQuantile as LeastQuantile
from .criteria.trimmed import Trimmed as Trimmed
from .errors import ExactFitWarning as ExactFitWarning
from .errors import FitError as FitError
from .errors import InputError as InputError
from .fitting.decomposition import decompose as decompose
from .fitting.many import fit_many as fit_many
from .fitting.path import fit_path as fit_path
from .fitting.single import fit as fit
from .formula import fit_formula as fit_formula
from .inference.asymptotics import asymptotic_covariance as asymptotic_covariance
from .inference.asymptotics import efficiency as efficiency
from .inference.asymptotics import influence as influence
from .inputs.censored import Censored as Censored
from .integrals.gauss_hermite import GaussHermite as GaussHermite
from .models.base import Family as Family
from .models.base import Model as Model
from .models.base import Parameter as Parameter
from .models.check import check_model as check_model
from .models.composite.mixture import Mixture as Mixture
from .models.composite.partial import Partial as Partial
from .models.composite.regression import Regression as Regression
from .models.composite.truncated import Truncated as Truncated
from .models.composite.zero_inflated import ZeroInflated as ZeroInflated
from .models.declared.density import Density as Density
from .models.declared.from_numpyro import from_numpyro as from_numpyro
from .models.families.beta import Beta as Beta
from .models.families.binomial import Binomial as Binomial
from .models.families.cauchy import Cauchy as Cauchy
from .models.families.exponential import Exponential as Exponential
from .models.families.exponential_power import ExponentialPower as ExponentialPower
from .models.families.gamma import Gamma as Gamma
from .models.families.geometric import Geometric as Geometric
from .models.families.gumbel import Gumbel as Gumbel
from .models.families.laplace import Laplace as Laplace
from .models.families.log_normal import LogNormal as LogNormal
from .models.families.log_series import LogSeries as LogSeries
from .models.families.logistic import Logistic as Logistic
from .models.families.multivariate_normal import MultivariateNormal as MultivariateNormal
from .models.families.multivariate_student_t import (
    MultivariateStudentT as MultivariateStudentT,
)
from .models.families.negative_binomial import NegativeBinomial as NegativeBinomial
from .models.families.normal import Normal as Normal
from .models.families.poisson import Poisson as Poisson
from .models.families.student_t import StudentT as StudentT
from .models.families.uniform import Uniform as Uniform
from .models.families.von_mises import VonMises as VonMises
from .models.families.weibull import Weibull as Weibull
from .results.comparison import Comparison as Comparison
from .results.comparison import compare as compare
from .results.decomposition import Decomposition as Decomposition
from .results.fit import Fit as Fit
from .results.many import Fits as Fits
from .results.path import Path as Path
from .solvers.minibatch import Minibatch as Minibatch
from .sources.chunks import Chunks as Chunks
from .storage.fits import load as load
from .studies.replicates import Bootstrap as Bootstrap
from .studies.resampling import bootstrap as bootstrap
from .studies.sampling import Contamination as Contamination
from .studies.simulation import simulate as simulate
from .studies.study import Study as Study

__version__: str
