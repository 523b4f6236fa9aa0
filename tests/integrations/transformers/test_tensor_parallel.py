import os
import socket
import subprocess
import sys
from pathlib import Path


def test_two_ranks_over_gloo_match_the_unsharded_model():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [
        *torchrun,
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        Path(__file__).parent / "sharded_ranks.py",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "rank 0 passed" in done.stdout and "rank 1 passed" in done.stdout
