"""Floating forward selection by least squares.

Its statistics are smooth functions of the data, unlike those of trees, so a small change to the
table rarely changes the order. A step costs no pass over the rows.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from fsengine.auto.design import Design
from fsengine.auto.ridge import RidgeState
from fsengine.execution.steps import Subset
from fsengine.kernels.arrays import Array
from fsengine.spec.defaults import (
    MAX_CHALLENGED_SIZE,
    MAX_PROXY_R2,
    MAX_STEPWISE_STEPS,
    MIN_Z_SCORE,
    TOLERANCE,
)


@dataclass(frozen=True)
class Ranking:
    """A subset of each size: a prefix of `order`, except where the search found a better one."""

    order: list[int]
    exceptions: list[Subset]
    significant_size: int  # no later item's gain passed the conditional test

    def get_subset(self, size: int) -> Subset:
        exception = next((subset for subset in self.exceptions if len(subset) == size), None)
        return exception or tuple(sorted(self.order[:size]))


class Move(NamedTuple):
    items: Subset
    gain: float  # a chi-square statistic
    degrees_of_freedom: int


def search_stepwise(
    design: Design,
    priors: Array,
    start: Sequence[int],
    alphas: Mapping[int, float],
    p_values: Array,
) -> Ranking:
    """Rank `design.items`, beginning with `start`. `priors` weighs each item's gain, `alphas` has
    the level of its test, and `p_values` its screening test's result. Items that gain no more than
    chance keep their order."""
    levels = np.array([alphas[item] for item in design.items])
    state = RidgeState(design)
    if start:
        state.add_items(start)
    significant_size = len(start)
    best: dict[int, tuple[float, Subset]] = {}  # by size: the unexplained variance, and the items

    def record_subset(items: Sequence[int], change: float) -> bool:
        """Whether `items`, whose fit is worse by the chi-square `change`, are their size's best."""
        unexplained = state.unexplained + change / state.scale
        if is_best := unexplained < best.get(len(items), (math.inf,))[0] * (1 - 1e-9):
            best[len(items)] = unexplained, tuple(sorted(items))
        return bool(is_best)

    for _ in range(min(2 * len(design.items), MAX_STEPWISE_STEPS)):
        # Far past the last significant step, the order of evidence is as good and more stable.
        is_exhausted = len(state.items) >= max(MAX_CHALLENGED_SIZE, 2 * significant_size)
        if is_exhausted or not (moves := _find_moves(state, priors, p_values, levels)):
            break
        if len(moves) > 1:  # an interaction skips sizes
            record_subset([*state.items, *moves[0].items], -moves[0].gain)
        previous = state.unexplained
        state.add_items(moves[-1].items)
        record_subset(state.items, 0)
        gain = max(previous - state.unexplained, 0) * state.scale
        while len(state.items) > len(start) + 1:
            losses = state.compute_item_losses()[len(start) :]
            weakest, loss = state.items[len(start) + losses.argmin()], losses.min()
            others = [item for item in state.items if item != weakest]
            if math.sqrt(gain) - math.sqrt(loss) < MIN_Z_SCORE or not record_subset(others, loss):
                break
            state.remove_item(weakest)
        min_gain = TOLERANCE * min(design.total_variance - state.unexplained, state.unexplained)
        alpha = max(alphas[item] for item in moves[-1].items)
        if chdtrc(moves[-1].degrees_of_freedom, gain) < alpha and gain > min_gain * state.scale:
            significant_size = len(state.items)
        significant_size = min(significant_size, len(state.items))
    order = list(dict.fromkeys([*state.items, *design.items]))
    subsets = (best[size][1] for size in sorted(best) if size < len(state.items))
    exceptions = [subset for subset in subsets if subset != tuple(sorted(order[: len(subset)]))]
    return Ranking(order, exceptions, significant_size)


def _find_moves(state: RidgeState, priors: Array, p_values: Array, levels: Array) -> list[Move]:
    """The best single item, and then an interaction's members if they gain more per item."""
    items, selected = np.array(state.design.items), set(state.items)
    gains, freedom = state.compute_item_gains(), state.degrees_of_freedom
    merits = np.sqrt(np.maximum(gains - freedom, 0) * priors)
    merits[[item in selected for item in state.design.items]] = 0
    # A subset of the screen's discoveries keeps its false discovery rate only if each member meets
    # Benjamini and Hochberg's bound for the subset's own size.
    merits[np.fmin(p_values, chdtrc(freedom, gains)) > (len(selected) + 1) * levels] = 0
    moves, leader = [], merits.argmax()
    if merits[leader]:
        # Of near copies that the leader does not significantly beat, the first column represents
        # all. The difference of two z-scores with correlation r has the variance 2 (1 − r).
        # The nonlinear terms add their own chi-square noise.
        correlations = state.compute_correlations(items[leader])
        variances = 2 * (1 - correlations) + freedom[leader] / gains[leader]
        is_tied = merits[leader] - merits <= MIN_Z_SCORE * np.sqrt(variances)
        is_tied &= (correlations**2 >= MAX_PROXY_R2) & (merits > 0)
        index = min([leader, *np.flatnonzero(is_tied)], key=items.__getitem__)
        moves.append(Move((int(items[index]),), gains[index], freedom[index]))
    best_rate = merits[leader] ** 2
    for members in state.design.block_items[len(items) :]:
        if missing := tuple(item for item in members if item not in selected):
            move = Move(missing, *state.compute_joint_gain(missing))
            if (rate := (move.gain - move.degrees_of_freedom) / len(missing)) > best_rate:
                best_rate, moves[1:] = rate, [move]
    return moves
