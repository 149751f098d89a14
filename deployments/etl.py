"""An ETL with the selection as a subflow: extract, select, train LightGBM, write.

python etl.py TABLE.parquet TARGET OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import lightgbm
import pandas as pd
from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from fsengine import Selection
from fsengine_flows import select_features

# Tables pass between tasks in memory: neither hashed for a cache nor written to a result store.
uncached_task = task(cache_policy=NO_CACHE, persist_result=False)


@uncached_task
def extract_table(source: str) -> pd.DataFrame:
    return pd.read_parquet(source)


@uncached_task
def train_model(table: pd.DataFrame, selection: Selection) -> lightgbm.Booster:
    inputs = selection.apply(table)
    inputs = inputs.astype(dict.fromkeys(inputs.select_dtypes("str"), "category"))
    is_classification = selection.task == "classification"
    model = (lightgbm.LGBMClassifier if is_classification else lightgbm.LGBMRegressor)(verbose=-1)
    return model.fit(inputs, table[selection.target]).booster_


@uncached_task
def write_outputs(table: pd.DataFrame, model: lightgbm.Booster, output_directory: Path) -> None:
    table.to_parquet(output_directory / "features.parquet")
    model.save_model(output_directory / "model.txt")


@flow(retries=1)
def train_on_selected(source: str, target: str, output_directory: str) -> Selection:
    table = extract_table(source)
    selection = select_features(table, target=target, leaks="exclude", output=output_directory)
    if selection.features:
        model = train_model(table, selection)
        write_outputs(selection.apply(table, keep=[target]), model, Path(output_directory))
    return selection


if __name__ == "__main__":
    print(train_on_selected(*sys.argv[1:]))
