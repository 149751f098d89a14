"""One run, from a validated dataset to its published result.

`select` and the Prefect flow both call these stages, and differ only in the evaluator they pass.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from fsengine.execution.evaluator import Evaluator
from fsengine.execution.journal import Journal
from fsengine.execution.loop import Loop
from fsengine.execution.progress import Progress, estimate_progress
from fsengine.execution.threads import get_cpu_count, limit_threads
from fsengine.inference.residual_model import ResidualModel
from fsengine.io.storage import Directory
from fsengine.model_selection.dependence import infer_dependence
from fsengine.model_selection.user_folds import attach_user_inputs
from fsengine.pipeline.assembly import build_selection
from fsengine.pipeline.assessment import assess_selection
from fsengine.pipeline.confirm import confirm_features
from fsengine.pipeline.methods import compute_batch, make_method
from fsengine.pipeline.search import SearchResult
from fsengine.preprocessing.absent_columns import handle_absences_and_leaks
from fsengine.preprocessing.canonical import canonicalize_table
from fsengine.preprocessing.ingest import Dataset, ingest
from fsengine.preprocessing.problem import Problem
from fsengine.publishing import publishing
from fsengine.publishing.outputs import OutputStore, compute_run_key
from fsengine.result.selection import Selection
from fsengine.spec import Spec

type ProgressCallback = Callable[[Progress], None]


def get_worker_count(spec: Spec) -> int:
    return spec.runner.workers or get_cpu_count()


def prepare_dataset(data: Any, spec: Spec, options: dict[str, Any] | None = None) -> Dataset:
    """Load and validate `data`, handle leaks, and infer the dependence between rows."""
    with limit_threads(get_worker_count(spec)):
        return infer_dependence(handle_absences_and_leaks(ingest(data, spec, options)))


class Run:
    """The constructor bins the table and prepares the method, so an infeasible spec fails early.

    Each stage runs its predecessors and caches its result, so the order of calls is irrelevant.
    The report shows the features' values only if `output` is `private` to the user.
    """

    def __init__(
        self, dataset: Dataset, output: Directory | None = None, private: bool = True
    ) -> None:
        self.dataset, self.spec, self.private = dataset, dataset.spec, private
        self.started, self.worker_count = time.monotonic(), get_worker_count(self.spec)
        self.store = OutputStore(output) if output else None
        with limit_threads(self.worker_count):
            dataset = attach_user_inputs(dataset)
            self.key = compute_run_key(self.spec, dataset.table) if self.store else None
            checkpoints = self.store.open_checkpoints(self.key) if self.store and self.key else None
            # A named fitness may be the user's own code, which expects the input's row order.
            if self.spec.search.kind == "auto" and not (self.spec.fitness or self.spec.estimator):
                dataset = replace(dataset, table=canonicalize_table(dataset.table))
            self.problem = Problem.from_dataset(dataset, checkpoints)
            self.method = make_method(self.problem)
            if self.spec.confirm.enabled:
                self.problem.get_cached(ResidualModel)  # bins the columns now, on all threads
        self.previous = self.store.read_selection() if self.store else None
        self.loop = Loop(Journal(checkpoints), self.problem.sizes)
        self.compute_batch = partial(compute_batch, self.problem)
        self.stage, self._search_started = "search", self.started
        self._search_result: SearchResult | None = None
        self._selection: Selection | None = None

    def __repr__(self) -> str:
        return f"Run(target={self.spec.target!r})"

    def make_local_evaluator(self, on_progress: ProgressCallback | None = None) -> Evaluator:
        return Evaluator(
            self.compute_batch,
            self.worker_count,
            lambda _: on_progress and on_progress(self.get_progress()),
        )

    def run_search(self, evaluator: Evaluator) -> SearchResult:
        if self._search_result is None:
            self._search_started = time.monotonic()
            plan = self.method.search(self.loop)
            self._search_result = evaluator.run_plan(self.loop, plan, self.spec.budget)
        return self._search_result

    def select_features(self, evaluator: Evaluator) -> Selection:
        if self._selection is None:
            search_result, assessment = self.run_search(evaluator), None
            self.stage = "confirm"
            plan = confirm_features(self.problem, search_result, self._get_previous_columns())
            findings = evaluator.run_plan(self.loop, plan)
            if self.spec.assess:
                self.stage = "assess"
                assessment = evaluator.run_plan(self.loop, assess_selection(self.problem))
            with limit_threads(self.worker_count):
                self._selection = build_selection(
                    self.dataset,
                    self.problem,
                    findings,
                    self.loop,
                    score_name=self.method.score_name,
                    assessment=assessment,
                    previous=self.previous,
                    key=self.key,
                    seconds=time.monotonic() - self.started,
                )
        return self._selection

    def _get_previous_columns(self) -> tuple[int, ...] | None:
        """The indices of the stored features, if `keep_previous` is set and all still exist."""
        previous, indices = self.previous, self.problem.table.column_indices
        if not (self.spec.keep_previous and previous and previous.target == self.dataset.target):
            return None
        if any(label not in indices for label in previous.features):
            return None
        return tuple(indices[label] for label in previous.features)

    def publish_selection(self, selection: Selection) -> Selection:
        """Return `selection` as it was stored: previously stored features keep their order."""
        if not self.store:
            return selection
        return publishing.publish_selection(self.store, selection, self.private, self.dataset.table)

    def get_progress(self) -> Progress:
        loop, labels = self.loop, self.problem.table.labels
        fraction, seconds_left = 0.95, None
        if self.stage == "search":
            elapsed = time.monotonic() - self._search_started
            fraction, seconds_left = estimate_progress(
                loop, self.spec.budget, self.method.expected_evaluations, elapsed
            )
            if not self.method.has_reliable_length:
                seconds_left = None
        best = [] if loop.best is None else [labels[j] for j in self.problem.get_columns(loop.best)]
        best_score = None if loop.best is None else loop.best_score
        evaluation_count = loop.computed_count + loop.replayed_count
        return Progress(self.stage, evaluation_count, best_score, best, fraction, seconds_left)


def run_locally(run: Run, on_progress: ProgressCallback | None = None) -> Selection:
    with run.make_local_evaluator(on_progress) as evaluator:
        selection = run.select_features(evaluator)
    return run.publish_selection(selection)
