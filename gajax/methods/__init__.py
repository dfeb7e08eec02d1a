"""The search methods. Each is a settings object whose `prepare` creates a `Search`."""

from gajax.methods.genetic import GA
from gajax.methods.hybrid.local import Local
from gajax.methods.hybrid.method import Hybrid
from gajax.methods.protocol import Method

# The methods that can be restored from saved settings, by their names in the file.
SERIALIZABLE_METHODS: dict[str, type[Method]] = {"GA": GA, "Hybrid": Hybrid, "Local": Local}
DEFAULT_METHOD = Hybrid()

__all__ = ["DEFAULT_METHOD", "GA", "SERIALIZABLE_METHODS", "Hybrid", "Method"]
