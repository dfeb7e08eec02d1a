"""Fit an equation to measurements, with no starting guess."""

# Names load on first use, so that `gajax --help` does not wait for JAX.
lazy from gajax import ga
lazy from gajax.api.compare import Comparison, compare
lazy from gajax.api.discover import Discovery, discover
lazy from gajax.api.fit import fit, minimize
lazy from gajax.api.fit_each import fit_each
lazy from gajax.api.hosts import fit_on_hosts
lazy from gajax.api.load import load
lazy from gajax.api.merge import merge
lazy from gajax.api.petab import Translation, fit_petab, read_petab
lazy from gajax.api.pools import Pools, pools
lazy from gajax.api.rank import Ranking, rank
lazy from gajax.api.replay import Replay, replay
lazy from gajax.api.resume import resume
lazy from gajax.data import read
lazy from gajax.inference.bootstrap import Bootstrap
lazy from gajax.inference.fit_summary import Derived, Uncertainty
lazy from gajax.inference.profile import Profile
lazy from gajax.methods import GA, Hybrid, Method
lazy from gajax.methods.ask_tell import AskTell
lazy from gajax.methods.gradient.method import Gradient
lazy from gajax.models.network.definition import Network
lazy from gajax.models.ode.integrators import Integrator
lazy from gajax.models.ode.python import ODE
lazy from gajax.models.python import Model
lazy from gajax.parameters import FixedPoint, Param
lazy from gajax.records import FitWarning, Run
lazy from gajax.result.batch_result import Fits
lazy from gajax.result.fit import Fit, Interrupted

__version__ = "0.3.0.dev0"
__all__ = [
    "GA",
    "ODE",
    "AskTell",
    "Bootstrap",
    "Comparison",
    "Derived",
    "Discovery",
    "Fit",
    "FitWarning",
    "Fits",
    "FixedPoint",
    "Gradient",
    "Hybrid",
    "Integrator",
    "Interrupted",
    "Method",
    "Model",
    "Network",
    "Param",
    "Pools",
    "Profile",
    "Ranking",
    "Replay",
    "Run",
    "Translation",
    "Uncertainty",
    "compare",
    "discover",
    "fit",
    "fit_each",
    "fit_on_hosts",
    "fit_petab",
    "ga",
    "load",
    "merge",
    "minimize",
    "pools",
    "rank",
    "read",
    "read_petab",
    "replay",
    "resume",
]
