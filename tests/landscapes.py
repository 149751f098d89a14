"""Synthetic score functions that need no data, and a driver that runs a search on them."""

import random

from fsengine.execution.evaluator import Evaluator
from fsengine.execution.journal import Journal
from fsengine.execution.loop import Loop
from fsengine.io.storage import Directory
from fsengine.searches import SEARCHES, Space
from fsengine.spec.sections import Budget

STOCHASTIC_SEARCHES = ["annealing", "genetic", "swarm", "scatter", "neighbourhood"]


def make_planted_landscape(optimum):
    """Return a score function whose only local maximum is the set of columns `optimum`."""
    return lambda subset: len(optimum & {*subset}) - 0.1 * len({*subset} - optimum)


def compute_noisy_score(subset):
    """Score a planted optimum plus noise that is deterministic in `subset`."""
    return random.Random(str(subset)).random() + make_planted_landscape({1, 4})(subset)


def run_search(kind, score, column_count, sizes=None, seed=0, directory=None, evaluations=None):
    """Run the search `kind` to its end and return the loop. `directory` holds the journal."""
    sizes = sizes or range(column_count + 1)
    loop = Loop(Journal(directory and Directory(str(directory))), sizes)
    space = Space(column_count, sizes[0], sizes[-1], rng=random.Random(seed))
    with Evaluator(lambda batch: list(map(score, batch)), 1) as evaluator:
        evaluator.run_plan(loop, SEARCHES[kind](space), Budget(evaluations=evaluations))
    return loop
