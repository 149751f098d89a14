"""The package's metadata, and each library's representations of missing text."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions, version

import numpy as np
import pandas as pd
import polars
import pytest

import fsengine
from fsengine import Spec
from fsengine.preprocessing.ingest import ingest
from helpers import ROOT, make_noise_frame, make_planted_frame

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
WORDS = ["yes", "no"]


def make_series(values, missing, dtype=object):
    """Return 200 values, of which every fifth is `missing`."""
    cells = [missing if row % 5 == 0 else values[row % len(values)] for row in range(200)]
    return pd.Series(cells, dtype=dtype)


# A naive conversion to str would turn these missing values into "None", "nan" or "<NA>".
TEXT_COLUMNS = {
    "None": make_series(WORDS, None),
    "nan": make_series(WORDS, np.nan),
    "NA": make_series(WORDS, pd.NA, "string"),
    "arrow": make_series(WORDS, None, "string[pyarrow]"),
    "category": make_series(WORDS, None, "category"),
    "mixed": make_series(["yes", 7], None),
}


@pytest.mark.parametrize("representation", TEXT_COLUMNS)
def test_missing_feature_value_is_not_a_category(representation):
    table = ingest(
        make_planted_frame(200).assign(word=TEXT_COLUMNS[representation]), Spec(target="y")
    ).table
    assert len(table.level_names["word"]) == 2
    assert (
        np.isnan(table.values[table.column_indices["word"]]) == TEXT_COLUMNS[representation].isna()
    ).all()


@pytest.mark.parametrize("representation", TEXT_COLUMNS)
def test_missing_target_value_is_not_a_class(representation):
    table = ingest(
        make_noise_frame(200)[0].assign(y=TEXT_COLUMNS[representation]), Spec(target="y")
    ).table
    assert (table.row_count, len(table.class_names)) == (160, 2)


@pytest.mark.parametrize("dtype", [polars.String, polars.Categorical, polars.Enum(WORDS)], ids=str)
def test_text_from_polars_keeps_its_values(dtype):
    word = polars.Series("word", TEXT_COLUMNS["None"].tolist(), dtype)
    frame = polars.DataFrame(make_planted_frame(200).to_dict("list")).with_columns(word)
    table = ingest(frame, Spec(target="y")).table
    codes = pd.Series(table.values[table.column_indices["word"]]).dropna().astype(int)
    assert list(table.level_names["word"][codes]) == word.drop_nulls().to_list()


def test_version_matches_the_package_metadata():
    assert fsengine.__version__ == version("fsengine")


def get_canonical_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_declared_dependencies_match_the_imports():
    modules = set()
    for directory in ("fsengine", "tasks", "flows"):
        for file in (ROOT / directory).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    modules.update(alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    modules.add(node.module.partition(".")[0])
    distributions = packages_distributions()
    imported = {
        get_canonical_name(distributions.get(module, [module])[0])
        for module in modules - sys.stdlib_module_names
        if not module.startswith("fsengine")
    }
    extras = [group for name, group in PROJECT["optional-dependencies"].items() if name != "dev"]
    groups = PROJECT["dependencies"], *extras
    declared = {get_canonical_name(item) for group in groups for item in group}
    # Imported only to handle objects that the user passes in.
    assert imported - declared == {"polars", "prefect-sqlalchemy"}
    assert declared - imported == {"s3fs"}  # fsspec imports it, for s3://
