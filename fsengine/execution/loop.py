"""The loop between plans and their results: it owns the memo, budget, journal and best subset.

It computes nothing itself. An evaluator reads `pending` and passes the results back.
"""

import math
import time
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Any

from fsengine.execution.journal import Journal
from fsengine.execution.steps import Item, Plan, Step, Subset, get_item_tag
from fsengine.spec.sections import Budget

# A full memo admits only a new best subset, which bounds an exhaustive search's memory.
MAX_MEMO_SIZE = 1_200_000
CHECKPOINT_SECONDS = 2.0


class StopReason(StrEnum):
    """Why a search ended. The values are stored as `stopped_by`."""

    CONVERGENCE = auto()
    SECONDS = auto()
    EVALUATIONS = auto()


class BudgetExhausted(Exception):
    """Thrown into the plan, which may catch it to return a partial result."""


class Loop:
    """Drives a plan, answering its batches from the memo or the journal where possible."""

    def __init__(self, journal: Journal, sizes: range = range(2**62)) -> None:
        self.journal = journal
        self.sizes = sizes  # the sizes that `best` may have
        self.history: dict[Subset, float] = {}  # the memo of scores, in order of proposal
        self.best: Subset | None = None
        self.best_score = -math.inf
        self.computed_count = self.replayed_count = 0
        self.stopped_by = StopReason.CONVERGENCE
        self.pending: dict[Item, None] = {}  # an ordered set
        self.outcome: Any = None  # the plan's return value
        self.seconds_per_item: dict[str, float] = {}  # the latest measurement, by tag
        self.timed_item_count = 1  # the number of items in the latest measurement
        self.saved_at = time.monotonic()
        self.deadline: float | None = None
        self._step_results: dict[Item, Any] = {}

    def start_plan(self, plan: Plan[Any], budget: Budget | None = None) -> None:
        """Advance `plan` to its first unknown result. Evaluations count only under a `budget`."""
        self._plan, self._budget = plan, budget
        self.outcome = self.deadline = None
        self._batch: Sequence[Item] | None = None
        self._new_results: dict[Item, Any] = {}  # None for an item that is still pending
        self._is_batch_truncated = False
        self._advance_plan()
        if budget and budget.seconds:  # replay does not count against the time limit
            self.deadline = time.monotonic() + budget.seconds

    def record_results(self, items: Sequence[Item], results: Sequence[Any], seconds: float) -> None:
        """Accept the results of some pending items, and advance the plan once none is left."""
        self.journal.append_results(items, results)
        self._new_results.update(zip(items, results, strict=True))
        if items[-1] != ():  # the empty subset is free, so its timing predicts nothing
            self.seconds_per_item[get_item_tag(items[0])] = seconds / len(items)
            self.timed_item_count = len(items)
        if self._budget:
            self.computed_count += len(items)
        if len(items) == len(self.pending):
            self.pending = {}
            self._advance_plan()
        else:
            for item in items:
                del self.pending[item]

    @property
    def is_past_deadline(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    @property
    def is_checkpoint_due(self) -> bool:
        return bool(self.journal.unsaved) and time.monotonic() - self.saved_at > CHECKPOINT_SECONDS

    def stop_plan(self, reason: StopReason) -> None:
        self.stopped_by, self.pending = reason, {}
        self._memoize_batch()
        try:
            self._plan.throw(BudgetExhausted)
        except StopIteration as stop:
            self.outcome = stop.value
        except BudgetExhausted:
            pass

    def record_score(self, subset: Subset, score: float) -> None:
        """Add a subset to the history and update `best`. A tie goes to the smaller subset."""
        is_contender = score >= self.best_score and len(subset) in self.sizes
        if is_contender and (
            self.best is None or score > self.best_score or len(subset) < len(self.best)
        ):
            self.best, self.best_score = subset, score
        elif len(self.history) >= MAX_MEMO_SIZE:
            return
        self.history[subset] = score

    def _advance_plan(self) -> None:
        """Send results to the plan until it ends or yields an item that must be computed."""
        while not self.pending:
            if self._is_batch_truncated:
                self.stop_plan(StopReason.EVALUATIONS)
                return
            results = None
            if self._batch is not None:
                new, memo = self._memoize_batch(), self._get_memo(self._batch)
                results = [memo[item] if item in memo else new[item] for item in self._batch]
            try:
                self._batch = self._plan.send(results)  # type: ignore[arg-type]
            except StopIteration as stop:
                self.outcome = stop.value
                return
            self._resolve_batch(self._batch)

    def _get_memo(self, batch: Sequence[Item]) -> dict[Any, Any]:
        return self._step_results if batch and isinstance(batch[0], Step) else self.history

    def _resolve_batch(self, batch: Sequence[Item]) -> None:
        """Set `pending` to the items, within the budget, that neither memo nor journal holds."""
        memo = self._get_memo(batch)
        new = dict.fromkeys([item for item in batch if item not in memo])
        if self._budget and self._budget.evaluations:
            remaining = self._budget.evaluations - self.computed_count - self.replayed_count
            if len(new) > remaining:
                new, self._is_batch_truncated = dict.fromkeys(list(new)[:remaining]), True
        self._new_results = new
        if self.journal.directory:
            for item in new:
                new[item] = self.journal.pop_result(item)
            self.pending = {item: None for item, result in new.items() if result is None}
        else:
            self.pending = new.copy()
        if self._budget:
            self.replayed_count += len(new) - len(self.pending)

    def _memoize_batch(self) -> dict[Item, Any]:
        """Move the new results to the memo in batch order, whatever their order of completion."""
        new, self._new_results = self._new_results, {}
        for item, result in new.items():
            if result is None:
                continue
            if isinstance(item, Step):
                self._step_results[item] = result
            else:
                self.record_score(item, result)
        return new
