import os
import shutil
import subprocess
import sys
import zipfile

import networkx as nx
import pytest

from tests.support import ROOT


def test_the_wheel_holds_the_whole_package_and_runs_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    files = [path for path in (ROOT / "gpuflow").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert [path for path in files if not (site / path.relative_to(ROOT)).exists()] == []

    shutil.copytree(ROOT / "pipelines/vector_add", tmp_path / "example")
    program = "import gpuflow.cli; print(gpuflow.__file__); gpuflow.cli.main()"
    line = [sys.executable, "-c", program, "run", "example/pipeline.yaml"]
    done = subprocess.run(
        line, cwd=tmp_path, env={**os.environ, "PYTHONPATH": site}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(site)) and "as expected" in done.stdout


def test_no_module_imports_itself_by_way_of_others():
    imports = pytest.importorskip("grimp").build_graph("gpuflow", cache_dir=None)
    graph = nx.DiGraph({name: imports.find_modules_directly_imported_by(name) for name in imports.modules})
    assert len(graph) > 100
    assert [circle for circle in nx.strongly_connected_components(graph) if len(circle) > 1] == []
