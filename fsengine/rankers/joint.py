"""Rankers that use the mutual information of pairs of columns. Scores are in nats."""

import heapq

import numpy as np

from fsengine.execution.threads import make_slices, parallel_map
from fsengine.kernels import bit_planes, counting
from fsengine.kernels.arrays import Array
from fsengine.preprocessing.discretize import BinnedColumns, discretize, discretize_target
from fsengine.preprocessing.table import Table
from fsengine.rankers.ranking import Ranking
from fsengine.spec import Spec
from fsengine.spec.methods import Method, Mrmr

MAX_PLANES = 31  # per categorical column; the cost of a pair is quadratic in this
MAX_PAIR_SCAN_WORDS = 4e10  # 64-bit words to popcount in one scan of pairs
# Scores are rounded before comparison, so that ties do not depend on the order of summation.
SCORE_DECIMALS = 11


class BitPlanes:
    """Binned columns as one bitset per level but the last, with the rows sorted by class."""

    def __init__(self, binned: BinnedColumns, target: Array, class_count: int) -> None:
        self.row_count, self.column_count = len(target), len(binned.level_counts)
        self.nlogn = nlogn = counting.make_nlogn_table(self.row_count)

        # Each class starts at a word boundary. The index `row_count` marks padding.
        class_sizes = np.bincount(target, minlength=class_count)
        class_offsets = np.r_[0, np.cumsum(-(-class_sizes // 64))]
        word_count = class_offsets[-1]
        row_order = np.full(word_count * 64, self.row_count, np.uint32)
        padding = class_offsets[:-1] * 64 - (np.cumsum(class_sizes) - class_sizes)
        bit_indices = np.arange(self.row_count) + np.repeat(padding, class_sizes)
        row_order[bit_indices] = np.argsort(target, kind="stable")

        # A categorical column's rarer levels, beyond MAX_PLANES, merge into its last level.
        max_planes = np.where(binned.categorical, MAX_PLANES, 255)
        plane_offsets = np.r_[0, np.cumsum(np.minimum(binned.level_counts - 1, max_planes))]
        self.planes = planes = np.empty((plane_offsets[-1], word_count), np.uint64)
        parallel_map(
            lambda chunk: bit_planes.pack_planes(
                binned.codes, row_order, plane_offsets, planes, chunk.start, chunk.stop
            ),
            make_slices(self.column_count, self.row_count, 4_000_000),
        )
        is_short = word_count < 48 * class_count  # the kernels then loop across planes instead
        transposed = np.ascontiguousarray(planes.T) if is_short else np.empty((0, 0), np.uint64)
        self.counts = bit_planes.count_margins(planes, plane_offsets, class_offsets, class_sizes)
        # The leading arguments of the pair kernels.
        self.layout = planes, transposed, plane_offsets, class_offsets, self.counts, nlogn

        # Sums of n·log(n): per column over its levels, and over its (level, class) cells.
        level_offsets = plane_offsets[:-1] + np.arange(self.column_count)
        self.level_sums = np.add.reduceat(nlogn[self.counts.sum(axis=0)], level_offsets)
        cell_sums = np.add.reduceat(nlogn[self.counts].sum(axis=0), level_offsets)
        self.conditional_sums = cell_sums - self.level_sums  # −n·H(target | column)
        self.target_sum = nlogn[-1] - nlogn[class_sizes].sum()  # n·H(target)
        self.relevance: Array = (self.conditional_sums + self.target_sum) / self.row_count

    def compute_pair_information(self, partner: int) -> tuple[Array, Array]:
        """Return I(column; partner) and I(column, partner; target) for every column."""
        chunk_sums = parallel_map(
            lambda chunk: bit_planes.sum_pair_nlogn(*self.layout, partner, chunk.start, chunk.stop),
            make_slices(self.column_count, max(self.row_count, 20_000), 10_000_000),
        )
        pair_sums, pair_class_sums = np.concatenate(chunk_sums, axis=1)
        redundancy = pair_sums + self.nlogn[-1] - self.level_sums - self.level_sums[partner]
        joint_relevance = pair_class_sums - pair_sums + self.target_sum
        return redundancy / self.row_count, joint_relevance / self.row_count


def _discretize_table(table: Table, spec: Spec) -> tuple[BinnedColumns, Array, int]:
    return discretize(table, spec.bins), *discretize_target(table, spec.bins)


def _find_best_column(scores: Array, excluded: list[int]) -> int:
    rounded = scores.round(SCORE_DECIMALS)
    rounded[excluded] = -np.inf
    return int(rounded.argmax())


def rank_by_mrmr(table: Table, settings: Mrmr, spec: Spec, top: int) -> Ranking:
    return compute_mrmr(*_discretize_table(table, spec), top, settings.form == "quotient")


def compute_mrmr(
    binned: BinnedColumns, target: Array, class_count: int, top: int, quotient: bool = False
) -> Ranking:
    """Rank by minimum redundancy, maximum relevance (Peng, Long and Ding 2005)."""
    relevance = counting.compute_mutual_information(
        binned.codes, binned.level_counts, target, class_count
    )
    planes = BitPlanes(binned, np.zeros(len(target), np.uint8), 1)  # redundancy ignores the target
    order = [_find_best_column(relevance, [])]
    scores, total_redundancy = [relevance[order[0]]], np.zeros(planes.column_count)
    while len(order) < top:
        total_redundancy += planes.compute_pair_information(order[-1])[0]
        redundancy = total_redundancy / len(order)
        # Peng's implementation adds 0.0001 bits to the denominator.
        denominator = redundancy + 1e-4 * np.log(2)
        criterion = relevance / denominator if quotient else relevance - redundancy
        order.append(_find_best_column(criterion, order))
        scores.append(criterion[order[-1]])
    return Ranking(np.array(order), np.array(scores))


def rank_by_jmi(table: Table, settings: Method, spec: Spec, top: int) -> Ranking:
    return compute_jmi(*_discretize_table(table, spec), top)


def compute_jmi(binned: BinnedColumns, target: Array, class_count: int, top: int) -> Ranking:
    """Rank by joint mutual information (Yang and Moody 1999)."""
    planes = BitPlanes(binned, target, class_count)
    order = [_find_best_column(planes.relevance, [])]
    scores, criterion = [planes.relevance[order[0]]], np.zeros(planes.column_count)
    while len(order) < top:
        criterion += planes.compute_pair_information(order[-1])[1]
        order.append(_find_best_column(criterion, order))
        scores.append(criterion[order[-1]])
    return Ranking(np.array(order), np.array(scores))


def rank_by_cmim(table: Table, settings: Method, spec: Spec, top: int) -> Ranking:
    return compute_cmim(*_discretize_table(table, spec), top)


def compute_cmim(binned: BinnedColumns, target: Array, class_count: int, top: int) -> Ranking:
    """Rank by conditional mutual information maximisation, with Fleuret's (2004) lazy updates."""
    codes, level_counts = binned.codes, binned.level_counts
    relevance = counting.compute_mutual_information(codes, level_counts, target, class_count)
    nlogn = counting.make_nlogn_table(len(target))
    order: list[int] = []
    scores: list[float] = []
    # A score can only fall, so only the top of the heap is updated, by one selected column at a
    # time. An entry ends with the number of selected columns that its score accounts for.
    heap = [
        (-round(score, SCORE_DECIMALS), column, score, 0)
        for column, score in enumerate(relevance.tolist())
    ]
    heapq.heapify(heap)
    while len(order) < top:
        _, column, score, update_count = heapq.heappop(heap)
        if update_count == len(order):
            order.append(column)
            scores.append(score)
            continue
        selected = order[update_count]
        joint_relevance = counting.compute_pair_information(
            codes, level_counts, selected, column, target, class_count, nlogn
        )
        score = min(score, joint_relevance - relevance[selected])
        heapq.heappush(heap, (-round(score, SCORE_DECIMALS), column, score, update_count + 1))
    return Ranking(np.array(order), np.array(scores))


def rank_by_pairs(table: Table, settings: Method, spec: Spec, top: int) -> Ranking:
    """Rank by the maximum of I(column; target | partner) over partners, and report the partner."""
    planes = BitPlanes(*_discretize_table(table, spec))
    column_count = planes.column_count
    if column_count < 2:
        return Ranking.from_scores(planes.relevance, partner=np.array([None]))
    plane_count, word_count = planes.planes.shape
    words_per_anchor = plane_count**2 / column_count * (word_count + 4 * len(planes.counts))
    anchor_count = column_count
    if words_per_anchor * column_count / 2 > MAX_PAIR_SCAN_WORDS:
        anchor_count = max(1, int(MAX_PAIR_SCAN_WORDS / words_per_anchor))
    if anchor_count < column_count:
        anchors = np.argsort(-planes.relevance, kind="stable")[:anchor_count]
        gains, partners = _scan_anchor_pairs(planes, anchors)
    else:
        gains, partners = _scan_all_pairs(planes)
    labels = np.fromiter((table.labels[partner] for partner in partners), object, len(partners))
    ranking = Ranking.from_scores(gains, gains.round(SCORE_DECIMALS), partner=labels)
    ranking.details["partners_tried"] = min(anchor_count, column_count - 1)
    return ranking


def _scan_all_pairs(planes: BitPlanes) -> tuple[Array, Array]:
    """Return each column's best gain and partner. Strided chunks balance the triangular scan."""
    results = parallel_map(
        lambda chunk: bit_planes.find_best_partners(*planes.layout, planes.conditional_sums, chunk),
        [np.arange(offset, planes.column_count, 16) for offset in range(16)],
    )
    gains, partners = map(np.array, zip(*results, strict=True))
    best = gains.argmax(axis=0), np.arange(planes.column_count)
    return gains[best] / planes.row_count, partners[best]


def _scan_anchor_pairs(planes: BitPlanes, anchors: Array) -> tuple[Array, Array]:
    """Return each column's best gain and partner, among the pairs that include an anchor."""
    gains, partners = np.full(planes.column_count, -np.inf), np.zeros(planes.column_count, int)
    for anchor in anchors:
        joint_relevance = planes.compute_pair_information(anchor)[1]
        joint_relevance[anchor] = -np.inf
        column_gains = joint_relevance - planes.relevance[anchor]
        improved = column_gains > gains
        gains[improved], partners[improved] = column_gains[improved], anchor
        anchor_gains = joint_relevance - planes.relevance
        gains[anchor], partners[anchor] = anchor_gains.max(), anchor_gains.argmax()
    return gains, partners
