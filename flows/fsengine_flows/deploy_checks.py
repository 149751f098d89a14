"""Validation that reports at deployment time what would otherwise fail in a scheduled run."""

import logging
import os
from typing import Any

from prefect.client.schemas.objects import WorkPool
from prefect.workers.process import ProcessWorker

from fsengine.errors import DataError, SpecError
from fsengine.io.column_names import ColumnResolver
from fsengine.io.load import read_column_names
from fsengine.spec import Spec
from fsengine_tasks.storage import get_source_options

logger = logging.getLogger("fsengine")


def check_job_variables(pool: WorkPool | None, pool_name: str, variables: dict[str, Any]) -> None:
    """Reject variables that the pool's template lacks, which a worker would silently ignore."""
    template = pool.base_job_template if pool else ProcessWorker.get_default_base_job_template()
    allowed = template.get("variables", {}).get("properties", {})
    unknown = [key for key, value in variables.items() if key not in allowed and value is not None]
    if allowed and unknown:
        raise SpecError(
            f"The {pool.type if pool else 'process'} pool {pool_name!r} has no job variable "
            f"{unknown[0]!r}; it has {', '.join(allowed)}. For an image, name a Docker or "
            "Kubernetes pool with --pool."
        )


def check_container_paths(spec: Spec, pool: WorkPool, is_mounted: bool) -> None:
    cause = f"Each run of the {pool.type} pool {pool.name!r} has its own ephemeral file system"
    if not spec.output:
        raise SpecError(f"{cause}. Give the spec an `output`, such as s3://bucket/prefix.")
    local_paths = list(filter(_is_local, [*_get_source_paths(spec), spec.output]))
    if local_paths and not is_mounted:
        raise SpecError(
            f"{cause}, so it cannot use {local_paths[0]}. Use object storage, such as s3://, or "
            "pass --mounted if that path is on a mounted volume."
        )


def check_targets(spec: Spec, source_must_exist: bool) -> None:
    """Reject a misspelt target or `by`. A remote source may be accessible to the worker only."""
    paths = _get_source_paths(spec)
    try:
        columns = ColumnResolver(read_column_names(spec, get_source_options(spec)))
    except (DataError, SpecError, OSError) as error:
        if paths and all(map(_is_local, paths)) and (source_must_exist or os.path.exists(paths[0])):
            raise
        logger.warning("The target is not checked, as the source is inaccessible here: %s", error)
        return
    for key, name in [*(("target", name) for name in spec.targets), ("by", spec.by)]:
        if name is not None and columns.find_label(name) is None:
            raise DataError(f"Bad data: {key}: {columns.format_not_found(name)}")


def _get_source_paths(spec: Spec) -> list[str]:
    path = spec.data.path if spec.data else None
    return [path] if isinstance(path, str) else list(path or ())


def _is_local(location: str) -> bool:
    return "://" not in location or location.startswith("file://")
