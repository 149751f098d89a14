"""Creates or updates a scheduled deployment of a spec, with crash recovery."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import (
    DeploymentScheduleCreate,
    DeploymentUpdate,
    WorkPoolCreate,
)
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound, ObjectUnsupported
from prefect.runner import Runner
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from fsengine.errors import SpecError
from fsengine.spec import Spec
from fsengine_flows import recovery
from fsengine_flows.deploy_checks import check_container_paths, check_job_variables, check_targets
from fsengine_flows.portability import check_urls_are_storable
from fsengine_flows.request import read_request
from fsengine_flows.selection import selection_flow
from fsengine_flows.server import is_server_configured
from fsengine_tasks.internals import MAX_PARAMETER_BYTES, call_sync

DEFAULT_POOL = "fsengine"
NO_SCHEDULE = "none"
SERVED_TAG = "fsengine-served"  # shows that a pause is from the end of `--serve`, not from a user


@dataclass(frozen=True)
class DeployOptions:
    """The options of `fsengine deploy`. An omitted option keeps its value on the server."""

    spec: Spec | str  # a string names a block, which each run reloads
    name: str
    cron: str | None = None
    timezone: str | None = None
    pool: str | None = None
    tags: list[str] = field(default_factory=list)
    job_variables: dict[str, Any] = field(default_factory=dict)
    is_mounted: bool = False  # local paths are on volumes that the pool's containers mount

    @property
    def full_name(self) -> str:
        return f"{selection_flow.name}/{self.name}"


def apply_deployment(options: DeployOptions) -> tuple[bool, str]:
    """Create or update the work pool, the deployment and the automations.

    Returns whether the deployment changed, and the name of its pool.
    """
    spec, parameters = _resolve_spec(options)
    with get_client(sync_client=True) as client:
        existing = _read_or_none(client.read_deployment_by_name, options.full_name)
        schedules = _get_new_schedules(options, existing)
        pool_name = options.pool or (existing and existing.work_pool_name) or DEFAULT_POOL
        variables = _merge_variables(existing and existing.job_variables, options.job_variables)
        is_mounted = options.is_mounted or bool(variables.get("volumes"))
        pool = _read_or_none(client.read_work_pool, pool_name)
        check_job_variables(pool, pool_name, options.job_variables)
        if pool and pool.type != "process":  # only a process pool uses the worker's file system
            check_container_paths(spec, pool, is_mounted)
        check_targets(spec, source_must_exist=not is_mounted)
        if not pool:
            _create_process_pool(client, pool_name)
        recovery.set_up_recovery()

        fields = _make_fields(options, existing, parameters)
        fields |= {"work_pool_name": pool_name, "job_variables": variables}
        if existing:
            return _update_deployment(client, existing, fields, schedules), pool_name
        call_sync(_make_deployment(options.name, fields, schedules or []).apply)
        return True, pool_name


def serve_deployment(options: DeployOptions) -> None:
    """Execute the deployment's runs from this process, without a worker."""
    if options.job_variables or options.pool:
        raise SpecError("--serve uses no pool, so it takes no --pool, --image or --job-variable")
    spec, parameters = _resolve_spec(options)
    check_targets(spec, source_must_exist=True)
    with get_client(sync_client=True) as client:
        existing = _read_or_none(client.read_deployment_by_name, options.full_name)
    if (schedules := _get_new_schedules(options, existing)) is None:
        schedules = _get_schedules(existing)
    fields = _make_fields(options, existing, parameters)
    fields["tags"].append(SERVED_TAG)
    deployment = _make_deployment(options.name, fields, schedules)
    if existing and existing.global_concurrency_limit:
        deployment.concurrency_limit = existing.global_concurrency_limit.limit
    recovery.set_up_recovery()
    print(f"Serving {options.full_name}; Ctrl-C stops it.", flush=True)
    runner = Runner(name=options.name, limit=1)
    call_sync(runner.add_deployment, deployment)
    asyncio.run(runner.start())


def _resolve_spec(options: DeployOptions) -> tuple[Spec, dict[str, Any]]:
    """Return the current spec and the deployment's flow parameters."""
    if not is_server_configured():
        raise SpecError(
            "A deployment needs a server: run `prefect server start` and set PREFECT_API_URL"
        )
    if isinstance(options.spec, str):
        return read_request(options.spec).spec, {"spec": options.spec}
    spec = options.spec.anchored()
    check_urls_are_storable(spec)
    parameters = {"spec": spec.plain()}
    if (byte_count := len(json.dumps(parameters))) > MAX_PARAMETER_BYTES:
        raise SpecError(
            f"The spec takes {byte_count // 1024:,} KB, and Prefect allows a deployment "
            f"{MAX_PARAMETER_BYTES // 1024} KB. Shorten `expect`, or deploy it as a block: in "
            'Python, fsengine_flows.SelectionSpec(spec=fsengine.Spec.load(FILE)).save("NAME"), '
            "and then `fsengine deploy fsengine-spec/NAME`"
        )
    return spec, parameters


def _read_or_none[T](read: Callable[[str], T], name: str) -> T | None:
    try:
        return read(name)
    except ObjectNotFound:
        return None


def _get_schedules(deployment: DeploymentResponse | None) -> list[Any]:
    return [entry.schedule for entry in deployment.schedules] if deployment else []


def _get_new_schedules(
    options: DeployOptions, existing: DeploymentResponse | None
) -> list[CronSchedule] | None:
    """Return the schedules to set, or None to keep the current ones."""
    if options.cron is None:
        if options.timezone:
            raise SpecError("--timezone needs --cron")
        return None
    current, requested = _get_schedules(existing), []
    timezone = options.timezone or (current[0].timezone if current else None)
    if options.cron != NO_SCHEDULE:
        try:
            requested.append(CronSchedule(cron=options.cron, timezone=timezone))
        except ValidationError as error:
            raise SpecError(f"Bad schedule: {error.errors()[0]['msg']}") from None
    return None if requested == current else requested


def _merge_variables(current: Any, updates: dict[str, Any]) -> dict[str, Any]:
    """Apply `updates` as a JSON merge patch: recursively, and None deletes a key."""
    merged = dict(current) if isinstance(current, dict) else {}
    for key, value in updates.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            merged[key] = _merge_variables(merged.get(key), value)
        else:
            merged[key] = value
    return merged


def _create_process_pool(client: SyncPrefectClient, name: str) -> None:
    template = ProcessWorker.get_default_base_job_template()
    try:
        client.create_work_pool(
            WorkPoolCreate(name=name, type="process", base_job_template=template)
        )
    except ObjectUnsupported:
        raise SpecError(
            "This Prefect plan does not allow process work pools. Use --serve, which needs no "
            "pool, or name a pool that the plan allows with --pool."
        ) from None


def _make_fields(
    options: DeployOptions, existing: DeploymentResponse | None, parameters: dict[str, Any]
) -> dict[str, Any]:
    tags = [*(existing.tags if existing else ()), recovery.TAG, *options.tags]
    return {
        "parameters": parameters,
        "tags": [tag for tag in dict.fromkeys(tags) if tag != SERVED_TAG],
        "version": version("fsengine"),  # the default is the commit of any enclosing repository
    }


def _make_deployment(name: str, fields: dict[str, Any], schedules: list[Any]) -> RunnerDeployment:
    deployment: RunnerDeployment = RunnerDeployment.from_flow(
        selection_flow,
        name=name,
        schedules=[DeploymentScheduleCreate(schedule=schedule) for schedule in schedules],
        enforce_parameter_schema=False,  # the flow validates; the JSON schema lacks the shorthands
        entrypoint_type=EntrypointType.MODULE_PATH,
        **fields,
    )
    return deployment


def _update_deployment(
    client: SyncPrefectClient,
    existing: DeploymentResponse,
    fields: dict[str, Any],
    schedules: list[CronSchedule] | None,
) -> bool:
    """Send only the differences, since any update deletes and recreates the scheduled runs."""
    changes = {key: value for key, value in fields.items() if getattr(existing, key) != value}
    if existing.paused and (SERVED_TAG in existing.tags or not existing.work_pool_name):
        client.resume_deployment(existing.id)
    if changes:
        changes["parameter_openapi_schema"] = selection_flow.parameters.model_dump_for_openapi()
        client.update_deployment(existing.id, DeploymentUpdate(**changes))
    if schedules is not None:
        is_active = all(entry.active for entry in existing.schedules)
        for entry in existing.schedules:
            client.delete_deployment_schedule(existing.id, entry.id)
        if schedules:
            client.create_deployment_schedules(
                existing.id, [DeploymentScheduleCreate(schedule=schedules[0], active=is_active)]
            )
    return bool(changes) or schedules is not None
