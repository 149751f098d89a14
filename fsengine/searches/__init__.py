"""The named searches. Each is a generator that yields batches of subsets and is sent scores."""

import math
from collections.abc import Callable, Mapping

from fsengine.errors import SpecError
from fsengine.searches import enumeration, sequential
from fsengine.searches.annealing import run_annealing
from fsengine.searches.convergence import Convergence
from fsengine.searches.genetic import run_genetic_search
from fsengine.searches.neighbourhood import run_neighbourhood_search
from fsengine.searches.scatter import run_scatter_search
from fsengine.searches.space import SearchGenerator, Space, Subset
from fsengine.searches.swarm import run_swarm_search
from fsengine.spec.methods import CustomSearch, Method

__all__ = [
    "SEARCHES",
    "SearchGenerator",
    "Space",
    "Subset",
    "check_feasible",
    "estimate_evaluation_count",
    "start_search",
]

SEARCHES: Mapping[str, Callable[..., SearchGenerator]] = frozendict(
    {
        "ranking": enumeration.run_ranking_search,
        "forward": sequential.run_forward_search,
        "backward": sequential.run_backward_search,
        "floating": sequential.run_floating_search,
        "best-first": sequential.run_best_first_search,
        "exhaustive": enumeration.run_exhaustive_search,
        "annealing": run_annealing,
        "genetic": run_genetic_search,
        "swarm": run_swarm_search,
        "scatter": run_scatter_search,
        "neighbourhood": run_neighbourhood_search,
    }
)
MAX_BACKWARD_COLUMNS = 300
MAX_EXHAUSTIVE_SUBSETS = 2**24
MAX_EXHAUSTIVE_FITS = 2**17  # applies instead if the fitness fits a model to each subset


def start_search(search: Method, space: Space) -> SearchGenerator:
    if isinstance(search, CustomSearch):
        generator: SearchGenerator = search.code(space)
        return generator
    return SEARCHES[search.kind](space, **search.model_dump(exclude={"kind", "by"}))


def check_feasible(search: Method, space: Space, fits_models: bool) -> None:
    """Raise SpecError if `search` could not finish on `space` in reasonable time."""
    advice = "Narrow the table first, as in screen: {by: jmi, top: %d}, or use search: auto."
    if search.kind == "exhaustive":
        limit = MAX_EXHAUSTIVE_FITS if fits_models else MAX_EXHAUSTIVE_SUBSETS
        if (count := enumeration.count_subsets(space)) > limit:
            formatted = f"{count:,}" if count < 10**30 else f"about 10^{math.log10(count):.0f}"
            raise SpecError(
                f"An exhaustive search of {space.count:,} columns has {formatted} subsets to "
                f"score, and the limit is {limit:,}. {advice % 12} Setting size.max also helps."
            )
    if search.kind == "backward" and space.count > MAX_BACKWARD_COLUMNS:
        raise SpecError(
            f"A backward search of {space.count:,} columns may score {space.count**2 // 2:,} large "
            f"subsets, and the limit is {MAX_BACKWARD_COLUMNS} columns. {advice % 50}"
        )


def estimate_evaluation_count(search: Method, space: Space) -> int:
    """Return a rough number of evaluations. It affects only the progress display."""
    match search.kind:
        case "exhaustive":
            return enumeration.count_subsets(space)
        case "backward":
            return space.count**2 // 2
        case "ranking":
            return space.largest + (space.count if space.order is None else 0)
        case "forward" | "floating" | "best-first":
            return space.count * min(space.largest, max(space.smallest, 10))
    return Convergence(space).expected_evaluations
