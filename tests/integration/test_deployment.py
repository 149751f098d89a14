"""Deployments and crash recovery, with a real server and worker."""

import os
import runpy
import shutil
import signal
from contextlib import chdir, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from tempfile import TemporaryDirectory

import pandas as pd
import psutil
import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolCreate
from prefect.events import ResourceSpecification, emit_event
from prefect.exceptions import ObjectUnsupported
from prefect.flow_engine import run_flow
from prefect.settings import get_current_settings
from prefect.states import Cancelling, Completed, Crashed, Pending, Running, Scheduled

import fsengine
from fsengine import Selection
from fsengine_flows import recovery, selection_flow
from helpers import (
    GC_TUNING_SOURCE,
    ROOT,
    assert_same_selection,
    find_events,
    list_segments,
    make_planted_frame,
    on_other_server,
    run_command,
    run_service,
    wait_until,
    write_spec,
)

pytestmark = [on_other_server, pytest.mark.usefixtures("client", "no_pictures")]
LONG_SEARCH = {"search": {"kind": "annealing", "steps": 3000}, "runner": {"workers": 1}}
# Makes a subprocess's flow emit a heartbeat every second, and sleep while the file `throttle`
# exists. The patch waits for the flow's import: pydantic cannot be imported during start-up.
SITECUSTOMIZE = """
import os, sys, time

class PatchOnImport:
    def find_spec(self, name, *_):
        if name != "fsengine_flows.selection":
            return None
        from fsengine.execution.loop import Loop
        from fsengine_flows import recovery

        def record_slowly(*arguments, record=Loop.record_results):
            time.sleep(0.5 * os.path.exists(os.path.join(os.path.dirname(__file__), "throttle")))
            record(*arguments)

        Loop.record_results, recovery.HEARTBEAT_SECONDS = record_slowly, 1

sys.meta_path.insert(0, PatchOnImport())
"""


@pytest.fixture
def throttle_file(tmp_path, monkeypatch):
    """While this file exists, a subprocess's search is slow enough to be killed midway."""
    (tmp_path / "sitecustomize.py").write_text(GC_TUNING_SOURCE + SITECUSTOMIZE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "throttle").touch()
    return tmp_path / "throttle"


def read_deployment(client, name):
    return client.read_deployment_by_name(f"select-features/{name}")


def create_run(client, deployment_name):
    return client.create_flow_run_from_deployment(read_deployment(client, deployment_name).id).id


def wait_for_state(client, run_id, state_name):
    def read_if_reached():
        run = client.read_flow_run(run_id)
        assert run.state.name != "Failed", run.state.message
        return run.state.name == state_name and run

    return wait_until(read_if_reached, 200)


@contextmanager
def shorten_timeout(client, name_part, deployment_name=None):
    """Add a copy of a recovery automation with the shortest timeout that Prefect allows."""
    (automation,) = (a for a in recovery.build_automations() if name_part in a.name)
    automation.name, automation.trigger.within = f"short: {name_part}", timedelta(seconds=10)
    if deployment_name:
        labels = {"prefect.resource.role": "deployment", "prefect.resource.name": deployment_name}
        automation.trigger.match_related.append(ResourceSpecification(labels))
    automation_id = client.create_automation(automation)
    try:
        yield
    finally:
        client.delete_automation(automation_id)


def kill_children(process):
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()


def test_deploy_is_idempotent(client, tmp_path, cli):
    arguments = "deploy", write_spec(tmp_path, make_planted_frame(), "twice"), "--cron", "0 6 1 1 *"
    assert "is deployed" in cli(*arguments)[0]
    first = read_deployment(client, "twice")
    assert "up to date" in cli(*arguments)[0]
    assert read_deployment(client, "twice").updated == first.updated
    assert len(client.read_automations()) == len(recovery.build_automations())
    assert first.parameters["spec"]["data"]["path"] == str(tmp_path / "table.parquet")
    assert "target" in first.parameter_openapi_schema["definitions"]["Spec"]["properties"]
    assert "Bad schedule" in cli(*arguments[:-1], "daily", status=2)[1]
    cli(*arguments[:-1], "none")
    assert read_deployment(client, "twice").schedules == []


def test_redeploy_preserves_settings_edited_on_the_server(client, tmp_path, cli):
    client.create_work_pool(WorkPoolCreate(name="docker", type="docker"))
    spec = write_spec(tmp_path, make_planted_frame(), "edited")
    assert "`output`" in cli("deploy", spec, "--pool", "docker", status=2)[1]
    spec = write_spec(tmp_path, make_planted_frame(), "edited", output="out")
    assert "--mounted" in cli("deploy", spec, "--pool", "docker", status=2)[1]
    options = "--pool docker --mounted --image ours:1 --tag team --job-variable env.A=1".split()  # noqa: SIM905
    cli("deploy", spec, *options, "--job-variable", "env.B=x", "--cron", "0 6 1 1 *")
    before = read_deployment(client, "edited")
    edits = {"concurrency_limit": 1, "tags": [*before.tags, "prod"], "work_queue_name": "urgent"}
    client.update_deployment(before.id, DeploymentUpdate(**edits, work_pool_name="docker"))

    spec = write_spec(tmp_path, make_planted_frame(), "edited", output="out", size=1)
    cli("deploy", spec, "--mounted", "--job-variable", "env.B=null", "--job-variable", "cpu=2")
    after = read_deployment(client, "edited")
    assert after.parameters["spec"]["size"]["max"] == 1
    assert after.job_variables == {"image": "ours:1", "env": {"A": "1"}, "cpu": 2}
    assert (after.tags, after.global_concurrency_limit.limit) == (["fsengine", "team", "prod"], 1)
    assert (after.work_pool_name, after.work_queue_name) == ("docker", "urgent")
    assert after.schedules == before.schedules != []


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"target": "yy"}, [], "did you mean 'y'"),
        ({"by": "c00"}, [], "by: there is no column"),
        ({"data": "memory://lake/t.csv?code=1"}, [], "may be a secret"),
        ({"data": "other.csv"}, [], "no such file"),
        ({"expect": {f"column {n}": "number" for n in range(8000)}}, [], "as a block"),
        ({}, ["--image", "ours:1"], "no job variable 'image'"),
        ({}, ["--pool", "unsupported"], "--serve"),
    ],
)
def test_deploy_reports_invalid_input_in_one_line(
    client, tmp_path, cli, monkeypatch, fields, options, message
):
    def raise_unsupported(*_):
        raise ObjectUnsupported(http_exc=Exception("Your plan does not support hybrid work pools"))

    monkeypatch.setattr(SyncPrefectClient, "create_work_pool", raise_unsupported)
    spec = write_spec(tmp_path, make_planted_frame(), "invalid", **fields)
    stderr = cli("deploy", spec, *options, status=2)[1]
    assert (message in stderr, stderr.count("\n")) == (True, 1), stderr
    assert "invalid" not in [deployment.name for deployment in client.read_deployments()]


def test_run_recovers_from_a_killed_process_and_a_killed_worker(
    client, tmp_path, cli, throttle_file
):
    frame, output = make_planted_frame(columns=30), tmp_path / "out"
    spec = write_spec(tmp_path, frame, "killed", output="out", **LONG_SEARCH)
    cli("deploy", spec, "--pool", "killed")
    run_id = create_run(client, "killed")
    # The documented command, with default polling: faster polling hides duplicate crash reports.
    with run_service("prefect", "worker", "start", "--pool", "killed", "--limit", 1) as worker:
        wait_until(lambda: list_segments(output))
        kill_children(worker)
        wait_until(lambda: client.read_flow_run(run_id).run_count == 2)
        with shorten_timeout(client, "silent"):
            segment_count = len(list_segments(output))
            wait_until(lambda: len(list_segments(output)) > segment_count)
            os.kill(worker.pid, signal.SIGSTOP)  # so that it cannot report the next crash
            kill_children(worker)
            throttle_file.unlink()
            expected = fsengine.select(frame, "y", **LONG_SEARCH)
            wait_for_state(client, run_id, recovery.RECOVERING)
    client.set_flow_run_state(run_id, Pending())  # this process acts as the next worker
    run_flow(selection_flow, client.read_flow_run(run_id))
    assert wait_for_state(client, run_id, "Completed").run_count == 3
    wait_until(lambda: find_events(recovery.ENDED_EVENT, run_id))
    assert_same_selection(resumed := Selection.load(output), expected)
    assert resumed.evaluations["reused"] > 0


def test_run_that_crashes_while_pending_fails_after_max_recoveries(client, tmp_path, cli):
    cli("deploy", write_spec(tmp_path, make_planted_frame(), "bounded"), "--pool", "idle")
    run_id = create_run(client, "bounded")
    for _ in range(recovery.MAX_RECOVERIES):
        client.set_flow_run_state(run_id, Pending())
        for _ in range(2):  # a worker reports each crash twice
            client.set_flow_run_state(run_id, Crashed())
            wait_for_state(client, run_id, recovery.RECOVERING)
    client.set_flow_run_state(run_id, Crashed())
    wait_until(lambda: find_events(f"prefect.flow-run.{recovery.GAVE_UP}", run_id))
    assert client.read_flow_run(run_id).state.is_failed()


def test_runs_that_never_start_are_rescheduled(client, tmp_path, cli):
    """One run's worker dies while it is Pending; the other's state events are lost.

    The two timeouts elapse concurrently, and each automation can match only its own run.
    """
    for name in ("stuck", "lost"):
        cli("deploy", write_spec(tmp_path, make_planted_frame(), name), "--pool", "idle")
    with shorten_timeout(client, "never start", "stuck"), shorten_timeout(client, "in vain"):
        stuck_id, lost_id = create_run(client, "stuck"), create_run(client, "lost")
        client.set_flow_run_state(lost_id, Pending())
        # This also gives the server time to load the automations.
        (pending,) = wait_until(lambda: find_events("prefect.flow-run.Pending", lost_id))
        related = [pending["resource"] | {"prefect.resource.role": "flow-run"}, *pending["related"]]
        worker = {"prefect.resource.id": "prefect.worker.a"}
        emit_event(recovery.SUBMITTED_EVENT, worker, related=related)
        client.set_flow_run_state(stuck_id, Pending())
        for run_id in (stuck_id, lost_id):
            wait_for_state(client, run_id, recovery.RECOVERING)


def test_timeouts_exceed_two_of_prefects_heartbeat_periods():
    period = timedelta(seconds=get_current_settings().flows.heartbeat_frequency)
    triggers = [automation.trigger for automation in recovery.build_automations()]
    timeouts = [t.within for t in triggers if "prefect.flow-run.heartbeat" in t.after]
    assert min(timeouts) > 2 * period


@pytest.mark.parametrize("scheduled_name", [recovery.RECOVERING, "AwaitingRetry"])
def test_late_crash_report_does_not_repeat_a_completed_run(client, tmp_path, cli, scheduled_name):
    spec = write_spec(tmp_path, make_planted_frame(), "late", output="out")
    cli("deploy", spec, "--pool", "idle")
    run_id = create_run(client, "late")
    for state in (Pending(), Running(), Completed(), Scheduled(name=scheduled_name), Pending()):
        client.set_flow_run_state(run_id, state)
    final_state = run_flow(selection_flow, client.read_flow_run(run_id), return_type="state")
    assert final_state.is_completed()
    assert (tmp_path / "out").exists() == (scheduled_name != recovery.RECOVERING)


@pytest.mark.usefixtures("throttle_file")
def test_served_run_saves_a_checkpoint_when_cancelled(client, tmp_path, cli):
    frame = make_planted_frame(columns=30)
    spec = write_spec(tmp_path, frame, "served", output="out", **LONG_SEARCH)
    env = {"PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    cli("deploy", spec, "--pool", "idle", "--cron", "0 6 29 2 *")
    with run_service("fsengine", "deploy", spec, "--serve", env=env) as process:
        wait_until(lambda: read_deployment(client, "served").status == "READY")
        run_id = create_run(client, "served")
        wait_until(lambda: list_segments(tmp_path / "out"))
        client.set_flow_run_state(run_id, Cancelling())
        wait_for_state(client, run_id, "Cancelled")
        process.send_signal(signal.SIGINT)
        wait_until(lambda: read_deployment(client, "served").paused)
    for is_paused in (False, True):  # a pause by `--serve` is lifted, but not one by the user
        cli("deploy", spec, "--pool", "idle")
        deployment = read_deployment(client, "served")
        assert (deployment.paused, deployment.schedules[0].active) == (is_paused, True)
        client.pause_deployment(deployment.id)
    assert not (tmp_path / "out/selection.json").exists()
    assert fsengine.select(spec=spec, budget={"seconds": 0.1}).evaluations["reused"] > 0


def test_deployed_window_ends_at_the_scheduled_time(client, tmp_path, cli):
    """The runs have no `output`, but one deployment, so the second is compared with the first."""
    frame = make_planted_frame(1200).assign(day=pd.date_range("2026-01-01", periods=4).repeat(300))
    frame["y"] += frame.c2 * (frame.day == "2026-01-03")
    data = {"path": "table.parquet", "window": {"column": "day", "last": "1 day"}}
    cli("deploy", write_spec(tmp_path, frame, "backfill", data=data), "--pool", "idle")
    for day in (2, 3):
        state = Scheduled(scheduled_time=datetime(2026, 1, day, 6, tzinfo=UTC))
        deployment_id = read_deployment(client, "backfill").id
        run = client.create_flow_run_from_deployment(deployment_id, state=state)
        selection = run_flow(selection_flow, run)
    assert (selection.rows["used"], selection.changes["added"]) == (300, ["c2"])


def test_example_deployments_run(client, tmp_path, cli, monkeypatch):
    directory = shutil.copytree(ROOT / "deployments", tmp_path / "deployments")
    runpy.run_path(directory / "make_data.py")
    cli("deploy", directory / "specs/surface.yaml")  # creates the work pool
    run_command("--no-prompt", "deploy", "--all", program="prefect", cwd=directory)
    run = client.read_flow_run(create_run(client, "churn-weekly"))
    monkeypatch.chdir(read_deployment(client, "churn-weekly").job_variables["working_dir"])
    run_flow(selection_flow, run)
    assert "plan" in Selection.load(directory / "runs/churn").features


def test_relative_output_is_not_written_to_a_workers_temporary_directory(monkeypatch):
    with TemporaryDirectory(suffix="prefect") as directory, chdir(directory):  # as a worker does
        monkeypatch.setenv("PREFECT__FLOW_RUN_ID", "set by the worker")
        selection_flow({"data": make_planted_frame(), "target": "y", "output": "relative"})
    assert Selection.load(f"{os.environ['PREFECT_HOME']}/fsengine/relative").features
