"""Runs a script on two `cpu` ranks, over gloo on the loopback."""

import os
import socket
import subprocess
import sys


def assert_ranks_pass(script):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", script]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "rank 0 passed" in done.stdout and "rank 1 passed" in done.stdout
