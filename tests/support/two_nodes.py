"""A Ray cluster of two nodes on loopback, run as a script: `two_nodes.py FOLDER PORT PORT PORT`.

The second node has a temporary folder of its own. With `--hide`, it also has
its own mounts, where FOLDER/head-only is empty and the head's copies of jobs' folders do not exist.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

folder, (port, dashboard, agent) = Path(sys.argv[1]), map(int, sys.argv[2:5])
each = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": 3}  # Ray needs no real GPUs to hand them out.
ports = {"gcs_server_port": port, "dashboard_port": dashboard, "dashboard_agent_listen_port": agent}
cluster = Cluster(initialize_head=True, head_node_args=each | ports | {"dashboard_host": "127.0.0.1"})
if "--hide" in sys.argv:
    os.unshare(os.CLONE_NEWNS)
    for path in (folder / "head-only", cluster.head_node.get_runtime_env_dir_path()):
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", path], check=True)

cluster.add_node(**each, temp_dir=str(folder / "second"))
print("two nodes are up", flush=True)
signal.pause()
