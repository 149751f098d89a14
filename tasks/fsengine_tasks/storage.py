"""The output directory of a flow run, and storage credentials from Prefect blocks."""

import json
import os
import re
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from prefect.blocks.system import Secret
from prefect.context import FlowRunContext
from prefect.settings import get_current_settings
lazy from prefect_sqlalchemy import SqlAlchemyConnector

from fsengine.errors import SpecError
from fsengine.io.storage import Directory
from fsengine.preprocessing.table import Table
from fsengine.publishing.outputs import UNFINISHED_CHECKPOINT_TTL_SECONDS
from fsengine.spec import Spec
from fsengine.spec.source import make_absolute
from fsengine_tasks.internals import load_block

CONNECTOR_PREFIX = "sqlalchemy-connector/"
_LOGIN_KEYS = ("url", "username", "password")


def get_storage_options(spec: Spec) -> dict[str, Any]:
    """Return the fsspec options in the block that `spec.credentials` names."""
    excluded = _LOGIN_KEYS if spec.data and spec.data.is_database else ()
    return {key: value for key, value in _load_credentials(spec).items() if key not in excluded}


def get_source_options(spec: Spec) -> dict[str, Any]:
    """Return the credentials for `spec.data`: a database login, or else the fsspec options."""
    if not (spec.data and spec.data.is_database):
        return get_storage_options(spec)
    return {key: value for key, value in _load_credentials(spec).items() if key in _LOGIN_KEYS}


def _load_credentials(spec: Spec) -> dict[str, Any]:
    if not (name := spec.credentials):
        return {}
    is_database = spec.data and spec.data.is_database
    if name.startswith(CONNECTOR_PREFIX):
        if not is_database:
            raise SpecError(f"Bad spec: the block {name!r} needs data.table or data.query")
        return {"url": _load_connector_url(name)}
    secret = _require_block(Secret, "Secret", name, "secret/").get()
    if is_database and isinstance(secret, str):
        return {"url" if "://" in secret else "password": secret}
    if not isinstance(secret, dict):
        raise SpecError(f"Bad spec: the block {name!r} must hold a JSON object")
    return secret


def _load_connector_url(name: str) -> Any:
    try:
        block_class = SqlAlchemyConnector  # resolves the lazy import
    except ImportError:
        raise SpecError(f"Bad spec: the block {name!r} needs prefect-sqlalchemy") from None
    connector = _require_block(block_class, "SQLAlchemy Connector", name, CONNECTOR_PREFIX)
    connection = connector.connection_info
    return connection.create_url() if hasattr(connection, "create_url") else str(connection)


def _require_block(block_class: Any, type_name: str, name: str, prefix: str) -> Any:
    try:
        return load_block(block_class, name.removeprefix(prefix))
    except ValueError:
        raise SpecError(f"Bad spec: there is no {type_name} block {name!r}") from None


def get_job_name(spec: Spec, labels: Sequence[Any] = ()) -> str:
    """Return a name that is stable across the runs of a job, whatever their rows and budget.

    The column `labels` distinguish the jobs that have neither an output nor a named source.
    """
    # Artifact keys allow only lowercase letters, digits and dashes.
    slug = re.sub(r"[^a-z0-9]+", "-", str(spec.target).lower()).strip("-")[:40] or "target"
    return f"{slug}-{_hash_job(spec, labels)}"


def _hash_job(spec: Spec, labels: Sequence[Any]) -> str:
    if spec.output:
        identity: Any = spec.output
    else:
        fields = {k: v for k, v in spec.anchored().plain().items() if k not in ("budget", "runner")}
        fields.get("data", {}).get("window", {}).pop("until", None)  # each scheduled run sets it
        identity = fields, None if _has_named_source(spec) else sorted(map(str, labels))
    return xxhash.xxh3_64_hexdigest(json.dumps(identity, default=lambda _: None).encode())[:8]


def _has_named_source(spec: Spec) -> bool:
    return bool(spec.data and (spec.data.path or spec.data.is_database))


def get_job_directory(spec: Spec, job_name: str) -> Directory | None:
    """Return the directory that successive runs share, or None if they are independent.

    Without `output`, only a deployment shows that two runs on a source belong to one job.
    """
    context = FlowRunContext.get()
    is_deployed = context and context.flow_run and context.flow_run.deployment_id
    if spec.output or (is_deployed and _has_named_source(spec)):
        return _resolve_output(spec, job_name)
    return None


def open_scratch_directory(job_name: str, table: Table) -> Directory:
    """Return a directory with no stored selection, for a run that has no job directory.

    It holds only the checkpoints of earlier attempts on the same table.
    """
    parent = get_current_settings().home / "fsengine" / "scratch"
    path = parent / f"{job_name}-{table.fingerprint[:16]}"
    path.mkdir(parents=True, exist_ok=True)
    path.touch()
    for sibling in parent.iterdir():
        with suppress(FileNotFoundError):  # a concurrent run removed it
            if time.time() - sibling.stat().st_mtime > UNFINISHED_CHECKPOINT_TTL_SECONDS:
                Directory(str(parent)).remove_entry(sibling.name)
    directory = Directory(str(path))
    for name in set(directory.list_names()) - {"checkpoints"}:
        directory.remove_entry(name)
    return directory


def get_partitions_directory(spec: Spec) -> Directory:
    """Return the directory of the partition checkpoints, which `publish` deletes."""
    directory = _resolve_output(spec, f"partitions-{_hash_job(spec, [])}")
    return directory / "checkpoints" / "partitions" if spec.output else directory


def _resolve_output(spec: Spec, default_name: str) -> Directory:
    home = get_current_settings().home / "fsengine"
    base = home if _is_in_worker_temp_directory() else Path()
    url = make_absolute(spec.output or str(home / default_name), base)
    return Directory(url, get_storage_options(spec))


def _is_in_worker_temp_directory() -> bool:
    """Without `working_dir`, a worker runs each flow in a directory that it deletes afterwards."""
    cwd, temp_root = Path.cwd().resolve(), Path(tempfile.gettempdir()).resolve()
    if "PREFECT__FLOW_RUN_ID" not in os.environ or temp_root not in cwd.parents:
        return False
    name = cwd.relative_to(temp_root).parts[0]
    return name.startswith(tempfile.gettempprefix()) and name.endswith("prefect")
