"""Origins for columns whose offset is so large that their powers are collinear."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from gajax.data import Table
from gajax.discovery.library import Library

# A column is shifted if its distance from zero, in standard deviations, to the power of the
# degree exceeds this. Normal equations lose twice as many digits as this number has.
_MAX_CONDITION = 3e3


def find_origins(library: Library, tables: Sequence[Table]) -> dict[str, float]:
    """Return a round number just below the values of each large-offset column in `library`."""
    origins = {}
    for name, degree in library.get_column_degrees().items():
        with suppress(ValueError):  # The search reports missing or invalid columns.
            values = np.concatenate([table.censored(name)[0] for table in tables])
            values = values[np.isfinite(values)]
            deviation = float(values.std()) if values.size else 0.0
            if deviation and abs(values.mean()) > deviation * _MAX_CONDITION ** (1 / degree):
                digits = -math.floor(math.log10(deviation))
                min_magnitude = float(np.abs(values).min())
                origin = round(math.floor(min_magnitude * 10.0**digits) / 10.0**digits, digits)
                origins[name] = math.copysign(origin, values.mean())
    return {name: origin for name, origin in origins.items() if origin}
