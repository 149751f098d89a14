"""Rankers: functions of (table, settings, spec, top) that order a table's columns."""

from collections.abc import Callable, Mapping

from fsengine.preprocessing.table import Table
from fsengine.rankers import embedded, joint, trees, univariate
from fsengine.rankers.ranking import Ranking
from fsengine.spec import Spec
from fsengine.spec.methods import Method

RANKERS: Mapping[str, Callable[..., Ranking]] = frozendict(
    {
        "pearson": univariate.rank_by_pearson,
        "spearman": univariate.rank_by_spearman,
        "anova": univariate.rank_by_anova,
        "chi-square": univariate.rank_by_chi_square,
        "information": univariate.rank_by_information,
        "mrmr": joint.rank_by_mrmr,
        "jmi": joint.rank_by_jmi,
        "cmim": joint.rank_by_cmim,
        "pairs": joint.rank_by_pairs,
        "linear": embedded.rank_by_coefficients,
        "lightgbm": trees.rank_by_lightgbm,
        "forest": trees.rank_by_forest,
        "network": embedded.rank_by_network,
        "projection": embedded.rank_by_projection,
    }
)


def rank_columns(table: Table, ranker: Method, spec: Spec, top: int | None = None) -> Ranking:
    """Rank at least the best `top` columns: greedy rankers stop there, and the others rank all."""
    top = min(top or table.column_count, table.column_count)
    return RANKERS[ranker.kind](table.training_table, ranker, spec, top)
