"""A genetic algorithm (Holland 1975; for features, Siedlecki and Sklansky 1989)."""

from collections.abc import Iterable

from fsengine.searches.convergence import Convergence
from fsengine.searches.space import ScoredSubset, SearchGenerator, Space, Subset, get_sort_key

CROSSOVER_PROBABILITY = 0.8
MUTATION_PROBABILITY = 0.55  # of each further mutation, so a child has 1.2 on average


def run_genetic_search(space: Space, population: int = 30) -> SearchGenerator:
    """Evolve a population until it stalls, and restart with a random one until convergence."""
    convergence = Convergence(space)
    while not convergence.is_converged:
        convergence.record_restart()
        yield from _evolve_population(space, population, convergence)


def _evolve_population(space: Space, size: int, convergence: Convergence) -> SearchGenerator:
    """Use binary tournaments, uniform crossover, mutation by single moves, and elitism."""
    rng = space.rng
    initial = [space.draw_any() for _ in range(size)]
    scores = yield from convergence.score_batch(initial)
    ranked = _rank_subsets(zip(initial, scores, strict=True))

    def select_parent() -> Subset:
        return ranked[min(rng.randrange(len(ranked)), rng.randrange(len(ranked)))][0]

    def make_child() -> Subset:
        child = select_parent()
        if rng.random() < CROSSOVER_PROBABILITY:
            first, second = set(child), set(select_parent())
            inherited = [column for column in sorted(first ^ second) if rng.random() < 0.5]
            child = space.fit([*(first & second), *inherited])
        while rng.random() < MUTATION_PROBABILITY:
            child = space.move(child)
        return child

    while not convergence.is_stalled:
        children = [make_child() for _ in range(size)]
        scores = yield from convergence.score_batch(children)
        elite = ranked[: max(1, size // 4)]
        ranked = _rank_subsets([*elite, *zip(children, scores, strict=True)])[:size]


def _rank_subsets(scored: Iterable[ScoredSubset]) -> list[ScoredSubset]:
    """Sort best first, dropping duplicates to keep the population diverse."""
    return sorted(dict(scored).items(), key=get_sort_key, reverse=True)
