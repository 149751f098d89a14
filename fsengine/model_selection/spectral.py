"""A transform of dependent rows into approximately uncorrelated components.

The components are the group means, the discrete cosine transform (DCT) along each group's rows and
along the period means, and the deviations within periods. They are grouped into frequency bands,
within which any usual dependence, from a random intercept to a random walk, gives a roughly
constant variance. `dof` stands for degrees of freedom.
"""

import numpy as np
from scipy import fft

from fsengine.execution.threads import locked_cached_property
from fsengine.kernels.arrays import Array
from fsengine.spec.defaults import BANDS_PER_OCTAVE, MIN_SAMPLE_SIZE

BACKFIT_ITERATIONS = 3  # to separate group effects from period effects in an unbalanced panel
WITHIN_PERIOD_FREQUENCY = 2.0  # a sentinel: DCT frequencies are below 1


class Partition:
    """Rows grouped by label, for aggregation along the last axis."""

    def __init__(self, labels: Array) -> None:
        self.order = np.argsort(labels, kind="stable")
        ordered = labels[self.order]
        edges = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
        self.starts, self.sizes = edges[:-1], edges[1:] - edges[:-1]

    @locked_cached_property
    def part_ids(self) -> Array:
        """The index of each row's part, in the sort order of the labels."""
        part_ids = np.empty(len(self.order), np.intp)
        part_ids[self.order] = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return part_ids

    def compute_sums(self, values: Array) -> Array:
        return np.asarray(np.add.reduceat(values.take(self.order, axis=-1), self.starts, axis=-1))

    def compute_means(self, values: Array) -> Array:
        return np.asarray(self.compute_sums(values) / self.sizes.astype(values.dtype))


class SpectralTransform:
    """The transform for rows with a group, a period or both. Without periods, it uses row order.

    Attributes, with one entry per component, sorted by band:
        band: The index of its frequency band.
        frequency: As a fraction of the Nyquist frequency; 0 for a group mean.
        dof: Its degrees of freedom.
        cluster_ids: Its group, or its row if there are no groups; negative for a period component.
        variance_shape: Within a band, the variance is proportional to some power of this.
    """

    def __init__(
        self, group: Array | None, period: Array | None, location: Array | None = None
    ) -> None:
        """With a `location` (rows × 2), the periods are spatial cells."""
        self.groups = None if group is None else Partition(group)
        self.periods = None if period is None else Partition(period)
        if self.periods and self.groups and self.periods.sizes.mean() < 3:
            # Merge periods, so that a period mean is not a single row of one group.
            self.periods = Partition(self.periods.starts[self.periods.part_ids] // 4)
        self.spatial_basis = None
        if self.periods and location is not None:
            self.spatial_basis = _compute_spatial_basis(self.periods.compute_means(location.T).T)
        self.row_count = row_count = len(group if group is not None else np.asarray(period))
        period_count = len(self.periods.sizes) if self.periods else 0
        # Variance that both factors explain goes to the groups if they span much of the time range,
        # and otherwise to the periods.
        self._fit_groups_first = False
        if self.periods and self.groups:
            time = self.periods.part_ids.astype(float)[None]
            between_variance = self.groups.compute_means(time)[0, self.groups.part_ids].var()
            self._fit_groups_first = between_variance < time.var() / 2
        self._period_dof = period_dof = max(period_count - 1, 0)  # excludes the grand mean

        frequency = np.arange(1, period_count) / max(period_count, 1)
        blocks = [
            (
                frequency,
                np.ones(period_dof),
                -1 - np.arange(period_dof),
                _compute_walk_spectrum(frequency),
            )
        ]
        self._series: list[Array] = []  # for each group size, the row indices: groups × size
        if groups := self.groups:
            order = groups.order if period is None else np.lexsort((period, groups.part_ids))
            absorbed = self._compute_absorbed_dof(groups)
            within_dof = 1 - max(period_dof - absorbed.sum(), 0) / row_count
            for size in np.unique(groups.sizes):
                group_ids = np.flatnonzero(groups.sizes == size)
                self._series.append(order[groups.starts[group_ids, None] + np.arange(size)])
                frequency = np.tile(np.arange(size) / size, len(group_ids))
                dof = np.where(frequency > 0, within_dof, np.repeat(1 - absorbed[group_ids], size))
                shape = np.where(frequency > 0, _compute_walk_spectrum(frequency), size)
                blocks.append((frequency, dof, np.repeat(group_ids, size), shape))
        elif period_count < row_count:
            ones = np.ones(row_count)
            dof = (1 - period_count / row_count) * ones
            blocks.append((WITHIN_PERIOD_FREQUENCY * ones, dof, np.arange(row_count), ones))
        frequency, dof, cluster_ids, shape = map(np.concatenate, zip(*blocks, strict=True))

        band = np.r_[
            _assign_bands(frequency[:period_dof], dof[:period_dof]) - 1000,
            _assign_bands(frequency[period_dof:], dof[period_dof:]),
        ]
        self._order = np.argsort(band, kind="stable")
        self._inverse_order = np.argsort(self._order, kind="stable")
        self.band, self.frequency, self.dof, self.cluster_ids, self.variance_shape = (
            array[self._order] for array in (band, frequency, dof, cluster_ids, shape)
        )

    def _compute_absorbed_dof(self, groups: Partition) -> Array:
        """Return the leverage of the period means on each group's mean. It is 1 for a group that
        has its periods to itself, whose mean is then a period component."""
        if (periods := self.periods) is None or self._fit_groups_first:
            return np.zeros(len(groups.sizes))
        cells = Partition(groups.part_ids * len(periods.sizes) + periods.part_ids)
        return groups.compute_means(cells.sizes[cells.part_ids] / periods.sizes[periods.part_ids])

    def transform(self, values: Array) -> Array:
        """Map `values` (variables × rows) to variables × components."""
        blocks, groups = [], self.groups
        if periods := self.periods:
            effects = periods.compute_means(values) * (not self._fit_groups_first)
            if groups:
                for _ in range(BACKFIT_ITERATIONS):
                    means = groups.compute_means(values - effects.take(periods.part_ids, axis=1))
                    effects = periods.compute_means(values - means.take(groups.part_ids, axis=1))
            mean_size = float(periods.sizes.mean())
            if self.spatial_basis is None:
                spectrum = fft.dct(effects, norm="ortho")
            else:
                spectrum = effects @ self.spatial_basis.astype(effects.dtype)
            blocks.append(spectrum[:, 1:] * mean_size**0.5)
            values = values - effects.take(periods.part_ids, axis=1)
        for rows in self._series:
            blocks.append(fft.dct(values.take(rows, axis=1), norm="ortho").reshape(len(values), -1))
        if not groups and len(self.band) > self._period_dof:
            blocks.append(values)
        return np.hstack(blocks).take(self._order, axis=1)

    def inverse_transform(self, components: Array) -> Array:
        """Invert `transform`, up to an additive constant."""
        values = self.invert_row_components(components)
        if periods := self.periods:
            effects = self.invert_period_components(components) / float(periods.sizes.mean()) ** 0.5
            values += effects.take(periods.part_ids, axis=1)
        return values

    def invert_period_components(self, components: Array) -> Array:
        """Map the components of the period means to variables × periods."""
        spectrum = np.zeros((len(components), self._period_dof + 1), components.dtype)
        spectrum[:, 1:] = components.take(self._inverse_order[: self._period_dof], axis=1)
        if self.spatial_basis is not None:
            return np.asarray(spectrum @ self.spatial_basis.T.astype(spectrum.dtype))
        return np.asarray(fft.idct(spectrum, norm="ortho"))

    def invert_row_components(self, components: Array) -> Array:
        """Map all other components to variables × rows."""
        spectra, start = components.take(self._inverse_order[self._period_dof :], axis=1), 0
        if not self.groups and spectra.shape[1]:
            return spectra
        values = np.zeros((len(spectra), self.row_count), spectra.dtype)
        for rows in self._series:
            block = spectra[:, start : (start := start + rows.size)]
            values[:, rows] = fft.idct(block.reshape(len(spectra), *rows.shape), norm="ortho")
        return values


def _compute_walk_spectrum(frequency: Array) -> Array:
    """Return the relative variances of a random walk's cosine components."""
    return np.asarray(np.sin(np.pi / 2 * np.maximum(frequency, 1e-9)) ** -2.0)


def _compute_spatial_basis(points: Array) -> Array:
    """The spatial analogue of the DCT: the eigenvectors of a centered Matérn kernel on standardized
    `points`, as columns. The first is constant, and the others follow from smooth to rough."""
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    kernel = (1 + distances) * np.exp(-distances)
    kernel -= kernel.mean(axis=0)
    kernel -= kernel.mean(axis=1, keepdims=True)
    return np.linalg.eigh(kernel + 1).eigenvectors[:, ::-1]


def _assign_bands(frequency: Array, dof: Array) -> Array:
    """Return band indices that increase with `frequency`, merging bands below MIN_SAMPLE_SIZE.

    The group means, at frequency 0, have their own band.
    """
    log_frequency = np.floor(BANDS_PER_OCTAVE * np.log2(np.maximum(frequency, 1e-30)))
    bin_ids = np.unique(log_frequency, return_inverse=True)[1]
    bin_dofs = np.bincount(bin_ids, dof)
    bands, band, band_dof = np.empty(len(bin_dofs), int), 0, 0.0
    for k, bin_dof in enumerate(bin_dofs):
        bands[k], band_dof = band, band_dof + bin_dof
        is_group_means = k == 0 and frequency.min() == 0
        if is_group_means or min(band_dof, bin_dofs[k + 1 :].sum()) >= MIN_SAMPLE_SIZE:
            band, band_dof = band + 1, 0.0
    return bands[bin_ids]
