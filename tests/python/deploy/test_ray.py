import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from manual import pages
from served import export_scorer, scorer_inputs

import vitrify

HERE = Path(__file__).parent
ROOT = HERE.parents[2]

# The cluster has a network of its own, with nothing but loopback, and no process outlives it.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
ISOLATED += [
    "sh",
    "-c",
    'ip link set lo up && mount --bind resolv.conf /etc/resolv.conf && "$@"',
    "sh",
]


def quiet_ray(home):
    """The environment in which Ray has no question for anybody outside the cluster."""
    # Without this file Ray asks the clouds' metadata servers where it is, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # Ray looks a name up as it starts. `ISOLATED` shows this file to the cluster alone.
    (home / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # A node then takes loopback for its address, and not its route to a public name server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def test_without_ray_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "vitrify.ray", raising=False)
    with pytest.raises(ImportError, match="pip install 'ray"):
        importlib.import_module("vitrify.ray")


@pytest.mark.slow
def test_a_cluster_of_two_nodes(tmp_path):
    model, program = export_scorer()
    program.save(tmp_path / "scorer.vitrify")
    x, ids = scorer_inputs(320)
    np.savez(tmp_path / "eager.npz", x=x, ids=ids, scores=model(x, ids, 2.0)["scores"])
    rows = vitrify.Input(min_shape=(1, 4), opt_shape=(8, 4), max_shape=(64, 4))
    vitrify.export(torch.nn.Linear(4, 2).eval(), (rows,)).save(tmp_path / "model.vitrify")
    blocks = pages.read_blocks(ROOT / "docs/deployment.md")
    (tmp_path / "manual.py").write_text("".join(filter(pages.needs_a_cluster, blocks)))
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('no node has PyTorch')")

    folders = [tmp_path, Path(vitrify.__file__).parents[1], os.environ.get("PYTHONPATH", "")]
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory() as sockets:
        variables = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "RAY_TMPDIR": sockets}
        variables |= {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", **quiet_ray(tmp_path)}
        command = [*ISOLATED, sys.executable, HERE / "cluster.py"]
        subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True, timeout=900)
