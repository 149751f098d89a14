"""Prefect tasks for the stages of a selection. Each can also be called from a user's own flow.

table = ingest("churn.parquet", target="churned")
run = discretize(table)
search(run)
publish(run, confirm(run))
"""

from fsengine_tasks.publishing import publish
from fsengine_tasks.steps import checkpoint, confirm, discretize, ingest, score, search

__all__ = ["checkpoint", "confirm", "discretize", "ingest", "publish", "score", "search"]
