"""Feature selection for tables: the few columns that matter, and a reason for every column."""

# Lazy imports keep `fsengine --help` and Prefect's plugin scan fast.
lazy from importlib.metadata import version as _get_version

from fsengine.errors import DataError, Rejected, SpecError
lazy from fsengine.api import rank, score, select
lazy from fsengine.execution.progress import Progress
lazy from fsengine.result.segments import Segments
lazy from fsengine.result.selection import Selection
lazy from fsengine.searches.space import Space
lazy from fsengine.selector import FeatureSelector
lazy from fsengine.spec import Spec

__all__ = [
    "DataError",
    "FeatureSelector",
    "Progress",
    "Rejected",
    "Segments",
    "Selection",
    "Space",
    "Spec",
    "SpecError",
    "rank",
    "score",
    "select",
]


def __getattr__(name: str) -> str:
    if name == "__version__":  # reading package metadata is too slow for import time
        return _get_version("fsengine")
    raise AttributeError(f"module 'fsengine' has no attribute {name!r}")
