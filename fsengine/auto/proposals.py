"""The few subsets of each size that the user's estimator chooses from."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from fsengine.auto.design import Design, DesignBuilder
from fsengine.auto.ridge import RidgeState
from fsengine.execution.steps import Step, Subset, Terms
from fsengine.preprocessing.problem import Problem
from fsengine.spec.defaults import PROPOSALS_PER_MODEL


@dataclass(frozen=True)
class ProposeExtensions(Step[list[Subset]]):
    """Extend `start` to `size` items of `pool`, by the largest gains of two least-squares models.

    One has curves, as trees do. The other is linear, so it tells a number from its logarithm.
    """

    tag = "propose-extensions"
    pool: Subset
    terms: Terms
    start: Subset
    size: int

    def run(self, problem: Problem) -> list[Subset]:
        pool, proposals = tuple(dict.fromkeys([*self.pool, *self.start])), []
        for design in problem.get_cached(_make_design_cache)(pool, self.terms):
            state = RidgeState(design)
            if self.start:
                state.add_items(self.start)
            while len(state.items) < self.size - 1:
                state.add_items(_rank_gains(state)[:1])
            count = PROPOSALS_PER_MODEL if self.size == len(self.start) + 1 else 1
            proposals += [tuple(sorted([*state.items, k])) for k in _rank_gains(state)[:count]]
        return proposals


def _rank_gains(state: RidgeState) -> list[int]:
    merits = state.compute_item_gains() - state.degrees_of_freedom
    items, selected = state.design.items, set(state.items)
    return [items[k] for k in np.argsort(-merits, kind="stable") if items[k] not in selected]


def _make_design_cache(problem: Problem) -> Any:
    builder = problem.get_cached(DesignBuilder)

    @lru_cache(1)
    def make_designs(pool: Subset, terms: Terms) -> tuple[Design, Design]:
        design = builder.make_design(pool, terms, builder.sample.training_rows)
        ordered = builder.sample.binned.ordered
        has_levels = [not ordered[problem.items[item]].all() for item in pool]
        is_kept = design.is_linear | np.isin(design.block_ids, np.flatnonzero(has_levels))
        is_kept &= design.block_ids <= len(pool)  # the later blocks are interactions
        linear = replace(
            design,
            block_items=design.block_items[: len(pool) + 1],
            block_ids=design.block_ids[is_kept],
            is_linear=design.is_linear[is_kept],
            means=design.means[is_kept],
            gram=design.gram[np.ix_(is_kept, is_kept)],
            links=design.links[is_kept],
        )
        return design, linear

    return make_designs
