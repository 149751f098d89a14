"""Assign a verdict and a reason to every input column."""

import math
from collections.abc import Hashable, Iterable

from fsengine.inference.evidence import EvidenceKind
from fsengine.io.exclusions import LEAK_EXCLUSIONS
from fsengine.model_selection.target_encoding import TargetEncoding
from fsengine.pipeline.confirm import Findings
from fsengine.preprocessing.factors import Part
from fsengine.preprocessing.ingest import Dataset
from fsengine.preprocessing.problem import Problem
from fsengine.result.verdicts import Verdict, VerdictRow


def assign_verdicts(dataset: Dataset, problem: Problem, findings: Findings) -> list[VerdictRow]:
    """The rows of `Selection.verdicts`: the features in order, then the rest by verdict."""
    labels, explainer = problem.table.labels, _Explainer(problem, findings)
    rows: dict[Hashable, VerdictRow] = {
        labels[j]: explainer.explain_selected(j) for j in findings.features
    }
    rows |= {
        label: explainer.explain_unselected(j)
        for j, label in sorted(enumerate(labels), key=lambda pair: str(pair[1]))
        if label not in rows
    }
    for j, frequency in findings.frequencies.items():
        rows[labels[j]]["frequency"] = frequency
    for name, members in zip(problem.spec.columns.together, dataset.together, strict=True):
        for label in rows.keys() & members:
            rows[label]["together"] = name
    for label in sorted(dataset.set_aside, key=str):
        rows[label] = {"verdict": Verdict.SET_ASIDE, "reason": str(dataset.set_aside[label])}
    for label in sorted(dataset.ignored, key=str):
        rows[label] = {"verdict": Verdict.IGNORED, "reason": str(dataset.ignored[label])}
    for label, reason in dataset.leaks.items():
        rows[label]["leak"] = True
        if dataset.set_aside.get(label) != LEAK_EXCLUSIONS[reason]:
            rows[label]["reason"] += f"; a likely leak: {reason}"
    order, feature_count = list(Verdict), len(findings.features)
    items = list(rows.items())
    unselected = sorted(items[feature_count:], key=lambda item: order.index(item[1]["verdict"]))
    return [
        {"column": label, **row, "verdict": row["verdict"].value}
        for label, row in items[:feature_count] + unselected
    ]


class _Explainer:
    """Builds the verdict row of one column of the table, given by its index `j`."""

    def __init__(self, problem: Problem, findings: Findings) -> None:
        self.problem, self.findings, self.labels = problem, findings, problem.table.labels
        search_result, evidence = findings.search_result, findings.evidence
        self.tests, self.eligible = evidence.columns, set(evidence.eligible)
        self.searched, self.screened = set(search_result.columns), set(search_result.screened or ())
        self.feature_by_substitute = {
            k: j for j, substitutes in findings.overlaps.substitutes.items() for k in substitutes
        }
        self.is_default_method = search_result.evidence is not None
        # The budget was exhausted before the default method scored any subset.
        self.is_truncated = self.is_default_method and search_result.score is None

    def explain_selected(self, j: int) -> VerdictRow:
        findings = self.findings
        bundle_members = [k for k in self.problem.expand_bundles([j]) if k != j]
        row = {"verdict": Verdict.SELECTED, **self._get_test_fields(j)}
        if j in self.problem.forced:
            reason = "listed in columns.force"
        elif j in self.eligible:
            reason = self._describe_evidence(j)
        elif self.eligible.intersection(bundle_members):
            reason = f"goes together with {self._format_labels(bundle_members)}"
        elif not findings.confirmed and j in self.searched:
            reason = "in the search's best subset; not confirmed"
        else:
            row["verdict"] = Verdict.SELECTED_WITHOUT_EVIDENCE
            status = "no evidence" if self.tests else "not tested"
            reason = f"{status}; the next best column to reach the size"
        if contribution := findings.contributions.get(j):
            row["contribution"], row["error"] = gain, error = contribution.overall
            if j in self.eligible and gain > 2 * error:
                reason += ", and lowers the held-out loss"
            if contribution.is_shifted:
                row["shifted"] = True
                reason += "; its own distribution has shifted"
        if findings.kept_previous:
            reason += "; kept from the previous run, as the new list is not significantly better"
        elif self.is_truncated and j not in self.problem.forced:
            reason += "; the budget ended before a list without it was tried"
        if j in findings.overlaps.substitutes:
            row["stand_ins"] = [self.labels[k] for k in findings.overlaps.substitutes[j]]
        return row | {"reason": reason}

    def explain_unselected(self, j: int) -> VerdictRow:
        findings, extra_fields = self.findings, {}
        if not self.tests:
            verdict, reason = Verdict.NOT_TESTED, "the budget ended before it was tested"
        elif drift := findings.search_result.drifted.get(j):
            verdict = Verdict.NOT_CHOSEN
            reason = f"it has {drift}: it harms the predictions for the latest period"
        elif j in findings.overlaps.explained:
            feature, fraction = findings.overlaps.explained[j]
            verdict, extra_fields = Verdict.REDUNDANT, {"redundant_with": self.labels[feature]}
            reason = f"redundant with {self.labels[feature]}, which explains {fraction:.0%} of it"
            if j in self.feature_by_substitute:
                reason += f"; it could stand in for {self.labels[self.feature_by_substitute[j]]}"
        elif j in self.eligible:
            verdict = Verdict.NOT_CHOSEN
            reason = f"{self._describe_evidence(j)}, but {self._describe_exclusion(j)}"
        elif not findings.evidence.complete:
            verdict = Verdict.NOT_TESTED
            reason = "shows nothing alone; the budget ended before it was tested beside others"
        elif j in self.searched:
            verdict = Verdict.NO_EVIDENCE
            reason = "the search picked it, but it failed confirmation"
        else:
            verdict, reason = Verdict.NO_EVIDENCE, "cannot be told from noise"
        return self._get_test_fields(j) | {"verdict": verdict, "reason": reason} | extra_fields

    def _format_labels(self, columns: Iterable[int]) -> str:
        return ", ".join(str(self.labels[j]) for j in columns)

    def _get_test_fields(self, j: int) -> VerdictRow:
        if not self.tests:
            return {}
        test = self.tests[j]
        return {"p_value": math.exp(test.log_p), "q_value": test.q_value, "proven": test.proven}

    def _describe_evidence(self, j: int) -> str:
        test = self.tests[j]
        condition = {
            EvidenceKind.MARGINAL: "",
            EvidenceKind.CONDITIONAL: " beside stronger columns",
            EvidenceKind.INTERACTION: f" together with {self._format_labels(test.partners)}",
        }[test.test_kind]
        parts = self.problem.get_cached(TargetEncoding).parts.get(j)
        if parts and parts != [Part.LEVELS]:
            names = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
            condition = f" through its {names}{condition}"
        if not test.proven:
            return f"likely carries signal{condition} (q = {test.q_value:.1g})"
        p_value = f"p = {math.exp(test.log_p):.1g}" if test.log_p > -200 else "p < 1e-86"
        return f"carries signal{condition} ({p_value})"

    def _describe_exclusion(self, j: int) -> str:
        """Why a column that has evidence was not selected."""
        findings, problem, spec = self.findings, self.problem, self.problem.spec
        if self.screened and j not in self.screened:
            return "the screen left it out"
        if findings.kept_previous:
            return "the previous run's list is kept"
        if self.is_truncated:
            return "the budget ended before a list with it was tried"
        if not self.is_default_method and j not in self.searched:
            return "the search's best subset does not hold it"
        if not self.tests[j].proven and not (self.is_default_method and spec.goal == "minimal"):
            return "it is not proven"
        if spec.size.max and len(problem.get_subset(findings.features)) == problem.sizes[-1]:
            return "size.max leaves no room"
        return "a list without it predicts as well"
