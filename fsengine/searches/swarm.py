"""Binary particle swarm optimisation (Kennedy and Eberhart 1997)."""

import math

import numpy as np

from fsengine.searches.convergence import Convergence
from fsengine.searches.space import SearchGenerator, Space, get_sort_key

ACCELERATION = 2.0


def run_swarm_search(space: Space, particles: int = 12) -> SearchGenerator:
    """Iterate a swarm until it stalls, and restart with a random one until convergence."""
    convergence = Convergence(space)
    while not convergence.is_converged:
        convergence.record_restart()
        yield from _iterate_swarm(space, particles, convergence)


def _iterate_swarm(space: Space, particle_count: int, convergence: Convergence) -> SearchGenerator:
    """Attract each particle to its personal best and to the best of its ring neighbourhood.

    A velocity is the log-odds that a particle includes a column. The ring topology delays
    premature convergence.
    """
    rng = np.random.default_rng(space.rng.getrandbits(64))
    # At these bounds a converged particle still adds about one column per step, and drops a few.
    min_velocity, max_velocity = -math.log(max(space.count / 1.5, 2)), 2.5
    velocity = np.full((particle_count, space.count), min_velocity, np.float32)
    positions = [space.draw_any() for _ in range(particle_count)]
    for row, subset in zip(velocity, positions, strict=True):
        row[list(subset)] = 1.0
    personal_bests = [(subset, -math.inf) for subset in positions]
    while True:
        scores = yield from convergence.score_batch(positions)
        if convergence.is_stalled:
            return
        for index, scored in enumerate(zip(positions, scores, strict=True)):
            personal_bests[index] = max(personal_bests[index], scored, key=get_sort_key)
        for index, subset in enumerate(positions):
            ring = (personal_bests[(index + offset) % particle_count] for offset in (-1, 0, 1))
            for best, _ in (personal_bests[index], max(ring, key=get_sort_key)):
                for sign, columns in ((1, {*best} - {*subset}), (-1, {*subset} - {*best})):
                    change = sign * ACCELERATION * rng.random(len(columns))
                    velocity[index, sorted(columns)] += change
        np.clip(velocity, min_velocity, max_velocity, out=velocity)
        included = rng.random(velocity.shape, np.float32) * (1 + np.exp(-velocity)) < 1
        positions = [space.fit(np.flatnonzero(row).tolist()) for row in included]
