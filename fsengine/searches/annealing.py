"""Simulated annealing (Kirkpatrick, Gelatt and Vecchi 1983), with chains that move in lockstep."""

import math
from statistics import median

from fsengine.searches.convergence import Convergence
from fsengine.searches.space import SearchGenerator, Space

FINAL_TEMPERATURE_RATIO = 0.05  # a cooling cycle's final temperature over its initial one


def run_annealing(space: Space, chains: int = 8, steps: int | None = None) -> SearchGenerator:
    """Repeat cooling cycles until convergence; with `steps`, run one cycle of that length."""
    convergence = Convergence(space)
    states = [space.draw() for _ in range(chains)]
    scores = list((yield from convergence.score_batch(states)))

    # The median score drop sets the temperature, so the search is invariant to the fitness's scale.
    drops: list[float] = []
    for _ in range(math.ceil(24 / chains)):
        new_scores = yield from convergence.score_batch([space.move(state) for state in states])
        drops += [abs(new - old) for new, old in zip(new_scores, scores, strict=True) if new != old]

    moves_per_cycle = min(convergence.max_stale_subsets // 4, 480 + space.count)
    cycle_length = steps or max(20, moves_per_cycle // chains)
    cooling_rate = FINAL_TEMPERATURE_RATIO ** (1 / cycle_length)
    while True:
        temperature = 0.7 * median(drops) if drops else 0.0
        drops, previous_best_score = [], convergence.best_score
        for _ in range(cycle_length):
            proposals = [space.move(state) for state in states]
            new_scores = yield from convergence.score_batch(proposals)
            for chain, score in enumerate(new_scores):
                if (drop := scores[chain] - score) > 0:
                    drops.append(drop)
                    if drop > -temperature * math.log(1 - space.rng.random()):  # Metropolis test
                        continue
                states[chain], scores[chain] = proposals[chain], score
            temperature *= cooling_rate
            if not steps and convergence.is_converged:
                return
        if steps:
            return
        # Restart the worse half of the chains: from the best subset if this cycle improved it,
        # which shares one chain's progress, and otherwise from random subsets.
        restarted = sorted(range(chains), key=scores.__getitem__)[: (chains + 1) // 2]
        has_improved = convergence.best_score > previous_best_score
        starts = [convergence.best if has_improved else space.draw_any() for _ in restarted]
        new_scores = yield from convergence.score_batch(starts)
        for chain, subset, score in zip(restarted, starts, new_scores, strict=True):
            states[chain], scores[chain] = subset, score
