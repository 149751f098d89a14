"""Clusters of near neighbors: exact copies, replicates of a specimen, and interpolated rows.

Each is a row that lies closer to other rows than the local density of the data explains. Natural
duplicates, as on rating scales, lie in dense regions and are left alone.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import ndtri
lazy from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from fsengine.execution.threads import make_slices, parallel_map
from fsengine.kernels.arrays import Array
from fsengine.kernels.hashing import hash_numbers, mix_bits
from fsengine.model_selection.dependence.probe import (
    ALPHA,
    MAX_RELATIVE_CLUSTER_SIZE,
    MIN_CLUSTERS,
    MIN_DESIGN_EFFECT,
    SMALL_SAMPLE_ROWS,
    Probe,
    encode_ranks,
    is_continuous,
    standardize_values,
)
from fsengine.model_selection.dependence.spatial import find_spatial_cells
from fsengine.preprocessing.table import Table

MIN_DUPLICATE_FRACTION = 0.02
MIN_REPEATED_CLUSTERS = 8  # fewer are default values, such as a row of zeros
MAX_ROWS = 50_000  # the search for the neighbors of all rows is quadratic
MIN_DIMENSIONS, MAX_DIMENSIONS = 3, 48
MAX_TIED_FRACTION = 0.5  # of a column's rows; sparse columns leave gaps between independent rows
QUERY_COUNT = 64  # rows that are tested before all are
MIN_GAP_FRACTION = 0.3  # of those, with a gap after their nearest neighbors
MIN_INTERPOLATED_FRACTION = 0.15  # of a class; by chance, a few rows of a plane are collinear
# The fraction of rows whose neighborhood is their whole cluster. Rough fields reach the first.
MIN_CLOSED_FRACTION, DECISIVE_CLOSED_FRACTION = 0.15, 0.5
NEIGHBOR_COUNT = 64
GAP_ALPHA = 0.05  # for one row
SEGMENT_NEIGHBOR_COUNTS = 24, 200  # searched for the near and the far end of a row's segment
MAX_COSINE = -1 + 1e-5  # of the angle between the two; this allows for rounded values


def is_target_clustered(probe: Probe, ids: Array, min_count: int = MIN_CLUSTERS) -> bool:
    """Whether the clusters `ids` significantly inflate the variance of the residuals' sum."""
    sizes = np.bincount(ids)
    if len(sizes) < min_count or np.count_nonzero(sizes > 1) < MIN_REPEATED_CLUSTERS:
        return False
    is_regular = sizes <= MAX_RELATIVE_CLUSTER_SIZE * np.median(sizes[sizes > 1])
    for residuals in (*probe.residuals, *probe.targets):
        sums, squares, fourths = (np.bincount(ids, residuals**k)[is_regular] for k in (1, 2, 4))
        excess = (sums**2 - squares).sum()
        error = np.sqrt(2 * abs((squares**2 - fourths).sum()))
        if excess > max(-ndtri(ALPHA) * error, (MIN_DESIGN_EFFECT - 1) * squares.sum()):
            return True
    return False


def find_copies(table: Table) -> Array | None:
    """Ids that a row shares with its copies, in the order of appearance; None without copies.

    Equal rows are copies unless another row differs from them in only one column.
    """
    row_count, columns = table.row_count, [*table.values, table.group, table.time]
    hashes = np.zeros(row_count, np.uint64)
    for count, column_hashes in enumerate(_iter_column_hashes(columns, slice(None)), 1):
        hashes += column_hashes
        # Most tables' rows differ within a few columns, so test after 1, 2, 4, ... columns.
        if count.bit_count() == 1 and _has_few_duplicates(hashes):
            return None
    if _has_few_duplicates(hashes):
        return None
    _, first_rows, ids, sizes = np.unique(hashes, True, True, True)
    is_isolated = sizes > 1
    for column_hashes in _iter_column_hashes(table.values, first_rows):
        is_isolated &= ~pd.Index(hashes[first_rows] - column_hashes).duplicated(keep=False)
        if not is_isolated.any():
            break
    # Where equal rows are natural, only a common factor of their counts shows duplication.
    hash_numbers(hashes, table.target, np.uint64(0))
    sizes = np.unique_counts(hashes).counts
    factor = int(np.gcd.reduce(sizes))
    if factor > 1 and len(sizes) >= MIN_CLUSTERS and sizes.max() > sizes.min():
        order, originals = np.argsort(hashes, kind="stable"), np.empty(row_count, np.intp)
        originals[order] = np.repeat(order[::factor], factor)
        return encode_ranks(originals)
    originals = np.where(is_isolated[ids], first_rows[ids], np.arange(row_count))
    return encode_ranks(originals) if is_isolated.any() else None


def _iter_column_hashes(
    columns: list[Array | None] | list[Array], rows: Array | slice
) -> Iterator[Array]:
    salts = mix_bits(np.arange(1, len(columns) + 1, dtype=np.uint64))
    for column, salt in zip(columns, salts, strict=True):
        if column is not None:
            hashes = np.zeros(len(values := column[rows]), np.uint64)
            hash_numbers(hashes, values, salt)
            yield mix_bits(hashes)


def _has_few_duplicates(hashes: Array) -> bool:
    return len(pd.unique(hashes)) > (1 - MIN_DUPLICATE_FRACTION) * len(hashes)


class NeighborSearch:
    """Euclidean neighbors in the standardized continuous columns. Results are cluster ids."""

    def __init__(self, probe: Probe) -> None:
        self.probe, self.table, self.rows = probe, probe.table, probe.shuffled_rows
        sample = probe.table.to_matrix(probe.numeric_columns, probe.rows[:SMALL_SAMPLE_ROWS])
        columns = probe.numeric_columns[is_continuous(sample, MAX_TIED_FRACTION)][:MAX_DIMENSIONS]
        self.is_feasible = (
            len(columns) >= MIN_DIMENSIONS and 2 * MIN_CLUSTERS <= len(self.rows) <= MAX_ROWS
        )
        if self.is_feasible:
            self.points = standardize_values(
                self.table.to_matrix(columns, self.rows), np.inf
            ).T.copy()

    def find_replicates(self) -> Array | None:
        """Link two rows if each lies inside the gap that surrounds the other's neighborhood."""
        if not self.is_feasible:
            return None
        points, row_count = self.points, len(self.rows)
        count = min(NEIGHBOR_COUNT, row_count // 4)
        margins = _find_gaps(_find_neighbors(points[:QUERY_COUNT], points, count)[1])[1]
        if np.mean(margins > 0) < MIN_GAP_FRACTION:
            return None
        neighbors, distances = _find_neighbors(points, points, count)
        sizes, margins = _find_gaps(distances)
        radius = np.median(distances[np.arange(row_count), sizes - 1][margins > 0])
        is_inside = np.arange(count) < sizes[:, None]
        graph = _make_graph(neighbors, is_inside) + sparse.eye_array(row_count)
        # Jarvis-Patrick clustering: mutual neighbors must also share most of their neighbors.
        mutual = sparse.coo_array(graph * graph.T * (graph @ graph.T))
        mutual.data = mutual.data > (np.maximum(sizes[mutual.row], sizes[mutual.col]) + 1) / 2
        mutual.eliminate_zeros()
        nearest = _make_graph(neighbors[:, :1], distances[:, :1] <= radius)
        ids = connected_components(mutual + nearest, directed=False)[1]
        # The folds of a curved manifold also leave gaps, but no closed neighborhoods.
        closed_fraction = np.mean((np.bincount(ids)[ids] == sizes + 1) & (margins > 0))
        if closed_fraction < MIN_CLOSED_FRACTION or (
            closed_fraction < DECISIVE_CLOSED_FRACTION and find_spatial_cells(self.probe)
        ):
            return None
        return self._get_ids(ids)

    def find_interpolated(self) -> Array | None:
        """For each row, the index of the nearest original row of its class; None if no class was
        oversampled as SMOTE does, with rows on the segment between two others."""
        if not self.is_feasible:
            return None
        target, originals = self.table.target[self.rows], np.arange(len(self.rows))
        classes = [np.flatnonzero(target == k) for k in range(self.table.class_count)]
        classes = [rows for rows in classes if len(rows) >= MIN_CLUSTERS]
        count = max(QUERY_COUNT // max(len(classes), 1), 8)
        oversampled = [
            rows
            for rows in classes
            if _is_interpolated(self.points[rows[:count]], self.points[rows]).mean()
            >= MIN_INTERPOLATED_FRACTION
        ]
        if len(oversampled) in (0, len(classes)):  # on a lattice, the rows of every class are
            return None
        for rows in oversampled:
            is_synthetic = _is_interpolated(self.points[rows], self.points[rows])
            if is_synthetic.mean() < MIN_INTERPOLATED_FRACTION:
                return None
            synthetic, real = rows[is_synthetic], rows[~is_synthetic]
            nearest = _find_neighbors(self.points[synthetic], self.points[real], 1, skip=0)[0]
            originals[synthetic] = real[nearest[:, 0]]
        return self._get_ids(self.rows[originals])

    def _get_ids(self, shuffled_ids: Array) -> Array:
        return np.asarray(shuffled_ids[np.argsort(self.rows)])


def _find_neighbors(
    queries: Array, points: Array, count: int, skip: int = 1
) -> tuple[Array, Array]:
    """The indices and distances of the `count` nearest `points`, after the `skip` nearest."""
    norms, stop = np.einsum("ij,ij->i", points, points), min(count + skip, len(points))

    def search_batch(batch: slice) -> tuple[Array, Array]:
        squares = norms - 2 * queries[batch] @ points.T
        nearest = np.argpartition(squares, stop - 1)[:, :stop]
        squares = (
            np.take_along_axis(squares, nearest, 1) + (queries[batch] ** 2).sum(axis=1)[:, None]
        )
        nearest = np.take_along_axis(nearest, np.argsort(squares), 1)
        return nearest[:, skip:], np.sqrt(np.maximum(np.sort(squares)[:, skip:], 1e-12))

    batches = parallel_map(search_batch, make_slices(len(queries), len(points), 2_000_000))
    indices, distances = map(np.concatenate, zip(*batches, strict=True))
    return indices, distances


def _find_gaps(distances: Array) -> tuple[Array, Array]:
    """Each row's number of neighbors before its largest gap, and the gap's margin of significance.

    Among independent rows, k × log(distance[k + 1] / distance[k]) has the same exponential
    distribution for every k, whatever the density and the dimension (Levina and Bickel, 2004).
    """
    k = np.arange(1, distances.shape[1])
    spacings = k * np.diff(np.log(distances))
    scale = np.median(spacings, axis=1, keepdims=True) / np.log(2)
    levels = GAP_ALPHA / k / np.sum(1 / k)  # small clusters are the more likely
    margins = spacings / np.where(scale > 0, scale, np.inf) + np.log(levels)
    return k[margins.argmax(axis=1)], margins.max(axis=1)


def _is_interpolated(queries: Array, points: Array) -> Array:
    """Whether each of `queries` lies between two other `points`."""
    near_count, far_count = SEGMENT_NEIGHBOR_COUNTS
    neighbors = _find_neighbors(queries, points, far_count)[0]

    def test_batch(batch: slice) -> Array:
        offsets = points[neighbors[batch]] - queries[batch, None]
        offsets *= (np.count_nonzero(offsets, axis=2) >= MIN_DIMENSIONS)[:, :, None]
        offsets /= np.maximum(np.linalg.norm(offsets, axis=2, keepdims=True), 1e-300)
        return np.asarray((offsets[:, :near_count] @ offsets.mT).min(axis=(1, 2)) < MAX_COSINE)

    batches = make_slices(len(queries), far_count * points.shape[1], 2_000_000)
    return np.concatenate(parallel_map(test_batch, batches))


def _make_graph(neighbors: Array, mask: Array) -> sparse.csr_array:
    edges = np.nonzero(mask)[0], neighbors[mask]
    return sparse.csr_array((np.ones(mask.sum()), edges), shape=(len(mask), len(mask)))
