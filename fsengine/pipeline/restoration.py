"""Confirmation must not overrule a custom fitness: restore the columns that it needs."""

import copy
import math
from dataclasses import dataclass, replace

from fsengine.execution.steps import Plan, Step, Subset, run_step
from fsengine.fitness.custom import CustomFitness
from fsengine.inference.evidence import Evidence
from fsengine.kernels.arrays import make_rng
from fsengine.preprocessing.problem import Problem
from fsengine.preprocessing.table import Table
from fsengine.spec import methods


@dataclass(frozen=True)
class TestByPermutation(Step[bool]):
    """An exact test at `confirm.alpha` of whether the fitness of `columns` needs `item`.

    It stops at the first permutation that scores as well (Besag and Clifford, 1991).
    """

    __test__ = False
    tag = "test-by-permutation"
    columns: Subset
    item: int

    def run(self, problem: Problem) -> bool:
        spec, table = problem.spec, problem.table
        assert isinstance(spec.fitness, methods.CustomFitness)
        code = spec.fitness.code
        rng, members = make_rng(spec.seed, f"permutation {self.item}"), problem.items[self.item]

        def score_table(table: Table) -> float:
            settings = copy.copy(code)  # `prepare` changes an instance's state
            return CustomFitness(table, methods.CustomFitness(code=settings), spec)([self.columns])[
                0
            ]

        def score_permutation() -> float:
            rows = rng.permutation(table.row_count)
            values = [each[rows] if j in members else each for j, each in enumerate(table.values)]
            return score_table(replace(table, values=values))

        score = score_table(table)
        count = math.ceil(1 / spec.confirm.alpha) - 1
        # A fitness without `prepare` holds its own data, so it cannot see a permutation.
        is_blind = hasattr(code, "score") and not hasattr(code, "prepare")
        return is_blind or all(score_permutation() < score for _ in range(count))


def restore_needed_columns(
    problem: Problem, evidence: Evidence, searched: Subset, confirmed: Subset
) -> Plan[Subset]:
    """Add to `confirmed` the proven columns of `searched` that pass a permutation test of the
    fitness, given the columns so far. The proof corrects for the search; the test cannot."""
    items = problem.get_subset(confirmed)
    proven = [j for j in evidence.ranking if j in searched and evidence.columns[j].proven]
    for item in dict.fromkeys(problem.item_indices[j] for j in proven if j in problem.item_indices):
        if item in items:
            continue
        extended = tuple(sorted([*items, item]))
        before, after = yield [items, extended]
        step = TestByPermutation(tuple(problem.get_columns(extended)), item)
        if after > before and (yield from run_step(step)):
            items = extended
    return tuple(problem.get_columns(items))
