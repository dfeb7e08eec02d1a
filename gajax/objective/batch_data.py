"""The traced data of many data sets, with a last axis that indexes them."""

from typing import Any, NamedTuple

import jax

from gajax.objective.simulation import Samples


class BatchData(NamedTuple):
    """The fields of `Samples` that differ between data sets, with a batch axis."""

    table: Any  # See `Samples`, for these five.
    weights: Any
    loss_scale: Any
    resolution: Any
    censoring: Any
    reference_resolution: Any  # The finer resolution against which a solution is checked.
    surrogate_weights: Any  # For least squares, if that may replace the loss.
    row_count: Any  # The rows to simulate.
    sample_count: Any  # The samples with a weight.
    output_stds: Any  # float[outputs]

    def merge_samples(self, shared_samples: Samples) -> Samples:
        """Return `shared_samples` with these fields, and a row range that covers the longest data
        set.
        """
        row_count, xp = self.row_count.max(), self.table.__array_namespace__()
        return shared_samples._replace(
            table=self.table,
            weights=self.weights,
            row_ranges=xp.stack([shared_samples.row_ranges[0, 0], row_count, row_count])[None],
            loss_scale=self.loss_scale,
            resolution=self.resolution,
            censoring=self.censoring,
            prior_weight=None if shared_samples.prior_weight is None else 1 / self.sample_count,
        )

    def select_samples(self, shared_samples: Samples, index: int) -> Samples:
        """Return the data of the data set at `index`, with no axis of data sets."""
        dataset: BatchData = jax.tree.map(lambda array: array[..., index], self)
        return dataset.merge_samples(shared_samples)
