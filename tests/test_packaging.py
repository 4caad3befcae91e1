import os
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, import_library


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_once_installed_outside_the_checkout(source, tmp_path):
    import_library("build")
    checkout, target = tmp_path / "checkout", tmp_path / "installed"
    ignored = shutil.ignore_patterns(".*", "build", "runs", "site", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=ignored)

    def run_command(*command, cwd=checkout, **options):
        return subprocess.check_output(command, cwd=cwd, text=True, **options)

    if source == "wheel":
        run_command(sys.executable, "-m", "build")  # The wheel is built from the sdist.
        [requirement] = checkout.glob("dist/*.whl")
    else:
        run_command("git", "init", "--quiet")
        run_command("git", "add", ".")
        run_command(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "commit",
            "-qm",
            "Test",
        )
        requirement = f"git+{checkout.as_uri()}"
    run_command(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        target,
        requirement,
    )

    assert (target / "mer_plugin/py.typed").exists()
    assert (target / "mer_plugin/adapters/higher.py").exists()
    assert not (target / "adapters").exists()
    environment = os.environ | {"PYTHONPATH": str(target), "PYTHONVERBOSE": "1"}
    log = run_command(
        target / "bin/mer-plugin",
        "demo",
        "--steps",
        "1",
        cwd=tmp_path,
        env=environment,
        stderr=subprocess.STDOUT,
    )
    assert "`relative:weight=1`" in log
    assert str(target / "mer_plugin/experiments/run/trainer.py") in log
