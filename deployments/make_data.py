"""Write the generated tables that the example specs read."""

from pathlib import Path

from fsengine.demo import churn, surface

data_directory = Path(__file__).parent / "data"
data_directory.mkdir(exist_ok=True)
churn().to_parquet(data_directory / "churn.parquet")
surface().to_parquet(data_directory / "surface.parquet")
surface().assign(split=["A", "B"] * 9000).to_parquet(data_directory / "halves.parquet")
