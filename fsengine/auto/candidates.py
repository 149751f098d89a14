"""From the tests' evidence on columns to the items that are ranked."""

from typing import NamedTuple

from fsengine.execution.steps import Subset, Terms
from fsengine.inference.evidence import Evidence, EvidenceKind
from fsengine.model_selection.crossfit import bin_training_rows
from fsengine.preprocessing.problem import Problem
from fsengine.spec.defaults import MAX_RANKED_ITEMS, RESCREENING_FACTOR
from fsengine.spec.methods import Estimator


class Candidates(NamedTuple):
    items: Subset  # by decreasing evidence: the eligible ones, then some that a resample may prefer
    log_p: tuple[float, ...]
    eligible_count: int
    conditional: Subset  # the items whose evidence is conditional on other columns
    accepted: Subset  # the items that the tests' own forward selection proved
    terms: Terms  # the proven interactions

    @property
    def ranked_items(self) -> Subset:
        return self.items[: min(self.eligible_count, MAX_RANKED_ITEMS)]


def collect_candidates(
    problem: Problem, evidence: Evidence, eligible: set[int], among: Subset | None
) -> tuple[Candidates, list[int]]:
    """The candidates, and all items in the order that they follow where none is ranked."""
    allowed = set(range(problem.table.column_count) if among is None else among)
    eligible, tests = eligible & allowed, evidence.columns
    columns = sorted(
        (j for j in evidence.ranking if j in problem.item_indices),
        key=lambda j: (j not in eligible, j not in allowed, tests[j].log_p * (j in eligible)),
    )
    leaders: dict[int, int] = {}  # each item's column with the best evidence
    for j in columns:
        leaders.setdefault(problem.item_indices[j], j)
    eligible_items = [item for item, j in leaders.items() if j in eligible]
    # A number and its logarithm are copies for the bins, but not for the user's estimator.
    is_binned = not isinstance(problem.spec.effective_fitness, Estimator)
    copies = _find_copies(problem, eligible_items, evidence.terms) if is_binned else set()
    distinct = [item for item in eligible_items if item not in copies]
    all_items = list(dict.fromkeys([*distinct, *leaders]))
    # A resample must be able to prefer items that just missed on all rows, or its score is biased.
    count = RESCREENING_FACTOR * max(min(len(distinct), MAX_RANKED_ITEMS), problem.sizes[0])
    items = [item for item in all_items if leaders[item] in allowed and item not in copies]
    items = items[: max(count, len(distinct))]
    if len(items) < problem.sizes[0]:
        items = all_items[: problem.sizes[0]]
    candidates = Candidates(
        tuple(items),
        tuple(tests[leaders[item]].log_p for item in items),
        len(distinct),
        tuple(item for item in items if tests[leaders[item]].test_kind != EvidenceKind.MARGINAL),
        problem.get_subset(evidence.model_columns),
        evidence.terms,
    )
    return candidates, all_items


def _find_copies(problem: Problem, items: list[int], terms: Terms) -> set[int]:
    """The items that fall into the same bins as an earlier one, in the same or the reverse order.
    The members of an interaction are exempt, since their difference may be what matters."""
    codes, first_items = problem.get_cached(bin_training_rows).codes, dict[bytes, int]()
    exempt = set(problem.get_subset([j for term in terms for j in term]))
    for item in sorted(items, key=lambda item: (item not in exempt, item)):
        bins = codes[problem.items[item]]
        first_items.setdefault(min(bins.tobytes(), (bins.max() - bins).tobytes()), item)
    return set(items) - exempt - set(first_items.values())
