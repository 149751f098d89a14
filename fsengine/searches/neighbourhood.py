"""Variable neighbourhood search (Mladenović and Hansen 1997)."""

from fsengine.searches.convergence import Convergence
from fsengine.searches.local_search import run_local_search, sample_candidates
from fsengine.searches.space import SearchGenerator, Space, get_sort_key


def run_neighbourhood_search(space: Space, depth: int = 8) -> SearchGenerator:
    """Perturb the best subset and search locally. Each failure adds a move, cycling at `depth`."""
    convergence = Convergence(space)
    best = yield from run_local_search(space, space.draw(), convergence, sample_candidates(space))
    move_count = 1
    while not convergence.is_converged:
        start = best[0]
        for _ in range(move_count):
            start = space.move(start)
        if candidates := sample_candidates(space):
            candidates = sorted({*candidates, *best[0]})
        optimum = yield from run_local_search(space, start, convergence, candidates)
        if get_sort_key(optimum) > get_sort_key(best):
            best, move_count = optimum, 1
        else:
            move_count = move_count % depth + 1
