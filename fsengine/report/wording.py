"""The sentences shared by the HTML report, the card, the figure, the terminal and the artifacts."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fsengine.result.verdicts import EvidenceLevel, Verdict, VerdictRow
lazy from fsengine.execution.loop import StopReason
lazy from fsengine.execution.progress import Progress
lazy from fsengine.result.formats import decode_label
lazy from fsengine.result.result import MEDIUM_EFFECT, Result
lazy from fsengine.result.tradeoff import (
    Z_95,
    find_milestones,
    get_percent_retained,
    get_size_tradeoff,
    is_honest,
)

MAX_LISTED_SIZES = 7
MAX_LISTED_SHIFTS = 5
_DROPPED_ROW_PHRASES = frozendict(
    without_target="had no target",
    without_weight="had no weight",
    without_exposure="had no exposure",
    without_frequency="had a frequency of zero",
    invalid="broke the schema",
    repeats="were repeats",
)


def format_names(labels: Sequence[Any], limit: int = 8, conjunction: str = "and") -> str:
    names = [str(label) for label in labels[:limit]]
    if len(labels) > limit:
        names.append(f"{len(labels) - limit:,} more")
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}"


def format_count(count: int, noun: str = "column") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_number(value: float) -> str:
    if 0.001 <= abs(value) < 10 or not value:
        return f"{value:z.3f}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.3g}"


def format_target(target: Any) -> str:
    return format_names(target) if isinstance(target, list) else str(target)


def format_title(selection: Result) -> str:
    count, total = len(selection.features), len(selection.verdicts)
    if count:
        subject = f"{count:,} of {format_count(total)}"
    else:
        subject = f"None of the {total:,} columns" if total > 1 else "No column"
    verb = "were" if count > 1 else "was"
    return f"{subject} {verb} selected for {format_target(selection.target)}"


def describe_selection(selection: Result) -> str:
    names = f": {format_names(selection.features)}" if selection.features else ""
    return f"{format_title(selection)}{names}."


def get_headline(selection: Result) -> list[str]:
    """The sentences that every view shows between `describe_selection` and the warnings."""
    describers = (
        describe_score,
        describe_winsorizing,
        describe_error_control,
        describe_changes,
        describe_health,
    )
    return [sentence for describe in describers if (sentence := describe(selection))]


def describe_score(selection: Result) -> str | None:
    """Compare the features' score with that of all columns."""
    if not is_honest(selection):
        return describe_assessment(selection) or _describe_search_score(selection)
    name, selected, all_columns = "skill", selection.score, selection.score_all_columns
    if metric := selection.metric:
        name, selected, all_columns = metric["name"], metric["selected"], metric["all_columns"]
    baseline = None if all_columns is None else format_number(all_columns)
    if not selection.features:
        return baseline and f"With all columns, held-out {name} is {baseline}."
    if selected is None:
        return None
    score = f"held-out {name} is {format_number(selected)}"
    if baseline is None:
        return f"With this list, {score}."
    if (percent := get_percent_retained(selection, selection.score, selected)) is None:
        return f"With this list, {score}, against {baseline} with all columns."
    comparison = f"keeps {percent}% of the predictive power of"
    if percent >= 100:
        comparison = "predicts as well as" if percent == 100 else "predicts at least as well as"
    return f"This list {comparison} all columns: {score}, against {baseline}."


def describe_winsorizing(selection: Result) -> str | None:
    if not (count := selection.rows.get("winsorized")):
        return None
    return (
        f"The target has outliers, and was winsorized in {format_count(count, 'row')}. Held-out "
        "scores are of that clipped target, and may be far lower on the original values."
    )


def _describe_search_score(selection: Result) -> str | None:
    if selection.score is None or not selection.searched:
        return None
    subset = "this list"
    if set(selection.searched) != set(selection.features):
        subset = f"its best list, of {format_count(len(selection.searched))},"
    return (
        f"The search scored {subset} at {selection.score_name} {format_number(selection.score)}. "
        "That is optimistic; assess gives an honest score."
    )


def describe_shorter_lists(selection: Result) -> str | None:
    milestones = find_milestones(selection).items()
    names = format_names([f"{percent}% with {format_count(size)}" for size, percent in milestones])
    return f"Shorter lists keep most of the power of all columns: {names}." if names else None


def describe_tradeoff(selection: Result) -> str | None:
    """A sample of the selection path in one sentence, for the views that have no chart."""
    name, points, _ = get_size_tradeoff(selection)
    if len(points) < 2:
        return None
    # The exponent concentrates the sample on small sizes, where the score changes fastest.
    fractions = (k / (MAX_LISTED_SIZES - 1) for k in range(MAX_LISTED_SIZES))
    indices = {round((len(points) - 1) * fraction**1.5) for fraction in fractions}
    listed = [point for index, point in enumerate(points) if index in indices or point.is_selected]
    scores = ", ".join(f"{format_number(point.value)} with {point.size:,}" for point in listed)
    return f"By number of columns, {name} is {scores}."


def get_evidence_level(selection: Result, row: VerdictRow) -> EvidenceLevel:
    return EvidenceLevel.from_row(row, selection.spec["confirm"]["alpha"])


def describe_error_control(selection: Result) -> str:
    """State which error rate is controlled for which features."""
    if not selection.features:
        return _describe_empty_selection(selection)
    if not selection.confirmed:
        return "Confirmation was off, so this is the search's own list, and it may hold noise."
    total = len(selection.features)
    labels: dict[EvidenceLevel, list[Any]] = {level: [] for level in EvidenceLevel}
    for row in selection.verdicts[:total]:
        labels[get_evidence_level(selection, row)].append(row["column"])
    proven, likely, unconfirmed = labels.values()
    bound, sentences = f"at most {100 * selection.spec['confirm']['alpha']:g}%", []

    def format_subject(count: int) -> str:
        if count == total:
            return {1: "It is", 2: "Both are"}.get(total, f"All {total:,} are")
        return f"{count:,} {'is' if count == 1 else 'are'}"

    if proven:
        subject, pronoun = format_subject(len(proven)), "it" if len(proven) == 1 else "any of them"
        sentences.append(f"{subject} proven: the chance that {pronoun} is pure noise is {bound}.")
    if likely:
        subject = format_subject(len(likely))
        scope = f"the {len(proven) + len(likely):,} with evidence" if unconfirmed else "the list"
        sentences.append(
            f"{subject} likely: the expected share of pure noise in {scope} is {bound}."
        )
    if unconfirmed:
        names, verb = format_names(unconfirmed, 4), "is" if len(unconfirmed) == 1 else "are"
        sentences.append(f"No promise covers {names}, which {verb} in the list unconfirmed.")
    return " ".join(sentences)


def _describe_empty_selection(selection: Result) -> str:
    verdicts = [row["verdict"] for row in selection.verdicts]
    if (budget := selection.stopped_by) != StopReason.CONVERGENCE:
        count = verdicts.count(Verdict.NOT_TESTED)
        untested = f", with {format_count(count)} not tested" if count else ""
        return f"The budget of {budget} ran out first{untested}, so this rules nothing out."
    if not selection.confirmed:
        return "The search found no list better than the empty one."
    if Verdict.NOT_CHOSEN in verdicts:
        return "Some columns carry signal, but none was chosen; each one's reason says why."
    rows = format_count(selection.rows["used"], "row")
    # Above MEDIUM_EFFECT, a warning already states the minimum detectable effect.
    if selection.weakest_effect is None or selection.weakest_effect > MEDIUM_EFFECT:
        return f"No candidate could be told from noise in {rows}. A weak effect may still exist."
    return (
        f"No candidate could be told from noise. With {rows}, a correlation under "
        f"{selection.weakest_effect:.2g} would likely go unseen."
    )


def format_contribution(row: dict[str, Any]) -> str:
    if row.get("contribution") is None:
        return ""
    gain, margin = row["contribution"], Z_95 * row["error"]
    digits = 1 if max(abs(gain), margin) >= 0.01 else 2
    return f"{gain:z.{digits}%} ± {margin:.{digits}%}"


def format_frequency(row: VerdictRow) -> str:
    return f"{row['frequency']:.0%}" if "frequency" in row else ""


def format_substitutes(row: VerdictRow) -> str:
    """An empty string if substitutes were not searched for."""
    if "stand_ins" not in row:
        return ""
    return format_names(row["stand_ins"], 5, "or") or "no single column"


def describe_changes(selection: Result) -> str | None:
    if not (changes := selection.changes):
        return None
    clauses, target = [], selection.target
    if (old_target := changes.get("previous_target")) is not None:
        old_name, new_name = format_target(old_target), format_target(target)
        clauses.append(f"the target changed from {old_name} to {new_name}")
    if changes["added"]:
        clauses.append(f"added {format_names(changes['added'])}")
    causes = dict.fromkeys(target if isinstance(target, list) else [target], "now the target")
    causes |= {row["column"]: row["verdict"] for row in selection.verdicts}
    dropped = defaultdict(list)
    for label in map(decode_label, changes["dropped"]):
        dropped[causes.get(label, "missing from the table")].append(label)
    clauses += [f"dropped {format_names(labels)} ({cause})" for cause, labels in dropped.items()]
    unchanged = "the same features" if "health" in changes else "no change"
    text = f"Since the run of {changes['since'][:10]}: {'; '.join(clauses) or unchanged}"
    if changes["kept_previous"]:
        text += ", as the new selection was not significantly better"
    if "promoted" in changes:
        text += f". This answer was promoted on {changes['promoted'][:10]}"
    return f"{text}."


def get_shifts(selection: Result) -> list[dict[str, Any]]:
    return list((selection.changes or {}).get("health", []))


def describe_shift(shift: dict[str, Any]) -> str:
    """The clauses for one row of `changes["health"]`, without its column."""
    templates = {
        "kind": "its type changed from {0[0]} to {0[1]}",
        "missing_rate": "its missing rate went from {0[0]:.0%} to {0[1]:.0%}",
        "psi": "its distribution shifted, with a PSI of {0:.2f}",
    }
    return format_names(
        [text.format(shift[key]) for key, text in templates.items() if key in shift]
    )


def describe_health(selection: Result) -> str | None:
    shifts = get_shifts(selection)
    clauses = [f"for {row['column']}, {describe_shift(row)}" for row in shifts[:MAX_LISTED_SHIFTS]]
    if omitted_count := len(shifts) - len(clauses):
        clauses.append(f"and {omitted_count:,} more")
    return f"Data health: {'; '.join(clauses)}." if clauses else None


def describe_assessment(selection: Result) -> str | None:
    if not selection.assessment:
        return None
    return (
        "Honest {metric} over {folds} outer folds: {selected:.3f} ± {selected_error:.3f}, "
        "against {all_columns:.3f} with all columns and {chance:g} by chance."
    ).format_map(selection.assessment)


def describe_rows(selection: Result) -> str:
    counts = selection.rows
    inferred = "" if "task" in selection.spec else " (inferred)"
    read = f" of {counts['read']:,}" if counts["read"] > counts["used"] else ""
    cases = f" that stand for {counts['cases']:,} cases" if "cases" in counts else ""
    dropped = "".join(
        f"; {counts[key]:,} {phrase}"
        for key, phrase in _DROPPED_ROW_PHRASES.items()
        if key in counts
    )
    return f"Task: {selection.task}{inferred}, on {counts['used']:,}{read} rows{cases}{dropped}."


def get_data_notes(selection: Result) -> list[str]:
    """The notes on sampling and on dependence between rows, except those shown as warnings."""
    notes = [*selection.source.get("notes", []), *selection.dependence.get("notes", [])]
    return [note for note in notes if note not in selection.warnings]


def describe_search(selection: Result) -> str:
    counts = selection.evaluations
    return (
        f"Search: {selection.spec['search']['kind']}, stopped by {selection.stopped_by}; "
        f"{format_count(counts['computed'], 'evaluation')} computed and {counts['reused']:,} "
        f"reused, in {selection.seconds:.1f} s."
    )


def get_run_details(selection: Result) -> list[str]:
    """The sentences of a view's footer. They repeat nothing from `get_headline`."""
    details = [describe_rows(selection), *get_data_notes(selection), describe_search(selection)]
    # With an optimistic score, `describe_score` has already shown the assessment.
    if is_honest(selection) and (assessment := describe_assessment(selection)):
        details.append(assessment)
    return details


def format_progress(progress: Progress) -> str:
    parts = [f"{progress.stage.capitalize()}: {progress.evaluations:,} evaluations"]
    if progress.seconds_left is not None:
        minutes, seconds = divmod(round(progress.seconds_left), 60)
        parts.append(f"about {minutes}:{seconds:02} left")
    if progress.best_score is not None and progress.best_features:
        names = format_names(progress.best_features, 4)
        parts.append(f"best so far {format_number(progress.best_score)} with {names}")
    return ", ".join(parts)
