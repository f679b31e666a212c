"""Several processes, on torch's and IPython's own launchers."""

import os
import socket
import subprocess
import sys

import pytest
from support import TIMEOUT, needs_torch

import leakmagic

RANK = """
import sys, torch, leakmagic
from torch import distributed
distributed.init_process_group("gloo")
rank, history = distributed.get_rank(), []
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))

def step():
    model.zero_grad()
    out = model(torch.randn(128, 64))
    out.sum().backward()
    if rank == 1:
        history.append(out)

leakmagic.check(step, runs=8).export(f"fixed{rank}.json")
leakmagic.check(step).export(f"default{rank}.json")
distributed.destroy_process_group()
"""


@needs_torch("2.0")
def test_ranks_stay_in_step_and_only_the_leaking_one_reports(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

    subprocess.run(
        [*launcher, f"--master_port={port}", "rank.py"], cwd=tmp_path, env=environment, check=True, timeout=TIMEOUT
    )

    for name, executions in (("fixed", 10), ("default", 12)):
        healthy, leaking = (leakmagic.load(tmp_path / f"{name}{rank}.json") for rank in (0, 1))
        assert (healthy.verdict, leaking.verdict) == ("clean", "leak"), (healthy, leaking)
        assert healthy.executions == leaking.executions == executions
        assert leaking.findings[0].cell_line.code == "history.append(out)"


def test_each_engine_gives_its_report(kernel):
    pytest.importorskip("ipyparallel")
    kernel.ok(
        "import ipyparallel\ncluster = ipyparallel.Cluster(n=2)\nclient = cluster.start_and_connect_sync(activate=True)"
    )
    try:
        kernel.ok("client[:].scatter('rank', [0, 1], flatten=True, block=True)\n%px %load_ext leakmagic\n%px kept = []")
        shown = kernel.ok("%%px --block\n%%leakcheck -o report --text\nif rank: kept.append(bytes(50_000))")
        pulled = kernel.ok("print([(type(one).__name__, one.verdict) for one in client[:]['report']])").stdout
    finally:
        kernel.ok("cluster.stop_cluster_sync()")

    shown = shown.stdout + "".join(data["text/plain"] for data in shown.displays + shown.updates)
    assert "CLEAN" in shown
    assert "kept keeps one bytes each run" in shown
    assert pulled == "[('Report', 'clean'), ('Report', 'leak')]\n"
