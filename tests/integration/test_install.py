"""The built package, installed outside the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys

import pytest

from helpers import ROOT, make_planted_frame, run_command, write_spec


def commit_working_tree(directory):
    """Commit the working tree, with its uncommitted changes, to a new repository."""
    subprocess.run(["git", "init", "--quiet", directory], check=True)
    git = ["git", f"--git-dir={directory}/.git", f"--work-tree={ROOT}"]
    git += ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "add", "--all"], cwd=ROOT, check=True)
    subprocess.run(
        [*git, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "-m", "Copy"], check=True
    )
    return directory


def test_install_from_git_matches_the_working_tree(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    package, site_directory = (
        f"git+{commit_working_tree(tmp_path / 'clone').as_uri()}",
        tmp_path / "site",
    )
    run_command("pip", "install", "--no-deps", "--target", site_directory, package, program="uv")

    def read_files(directory):
        files = (f for f in directory.rglob("*") if f.is_file() and "__pycache__" not in f.parts)
        return {file.relative_to(directory): file.read_bytes() for file in files}

    for directory in (
        ROOT / "fsengine",
        ROOT / "tasks/fsengine_tasks",
        ROOT / "flows/fsengine_flows",
    ):
        assert read_files(site_directory / directory.name) == read_files(directory) != {}


def test_wheel_runs_in_a_project_with_its_own_flows_and_tasks(tmp_path):
    run_command("build", "--wheel", "--out-dir", tmp_path, ROOT, program="uv")
    (package,) = tmp_path.glob("*.whl")
    site_directory, project = tmp_path / "site", tmp_path / "project"
    run_command("pip", "install", "--no-deps", "--target", site_directory, package, program="uv")
    kernels = "fsengine/kernels/__pycache__"  # numba checks the cache against the source
    if (ROOT / kernels).is_dir():
        shutil.copytree(
            ROOT / kernels,
            site_directory / kernels,
            ignore=shutil.ignore_patterns("*tmp*", "*.pyc*"),
        )
    (project / "flows").mkdir(parents=True)
    for name in ("flows/__init__.py", "tasks.py"):
        (project / name).write_text("raise ImportError('the wrong module')")
    write_spec(project, make_planted_frame(), search="annealing", output="out")

    no_server = {"PREFECT_HOME": str(tmp_path / "home"), "PREFECT_API_URL": ""}
    # -S excludes the editable install; the dependencies come from this environment.
    path = os.pathsep.join([str(site_directory), *site.getsitepackages()])
    result = subprocess.run(  # includes the first start of an ephemeral server
        [sys.executable, "-S", "-m", "fsengine_flows", "run", "spec.yaml", "--json"],
        env=os.environ | {"PYTHONPATH": path} | no_server,
        cwd=project, capture_output=True, text=True,
    )  # fmt: skip
    assert result.returncode == 0, result.stderr
    assert sorted(json.loads(result.stdout)["features"]) == ["c0", "c1"]
    assert "were selected for y" in (project / "out/report.html").read_text()
