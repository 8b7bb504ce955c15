"""Lightning's own launchers, which do not set LOCAL_WORLD_SIZE."""

import json

import warm
from support import MIB


def test_two_ranks_share_the_cap_under_every_launcher(tmp_path):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    warm.python("-m", "trainers.lightning_ranks", tmp_path, **variables)
    reports = {path.stem: json.loads(path.read_text()) for path in tmp_path.iterdir()}
    launchers = ["ddp", "ddp_fork", "ddp_notebook", "ddp_spawn", "slurm", "fabric"]
    assert {name: cap for name, (cap, _) in reports.items()} == {
        f"{launcher}-{rank}": 32 * MIB for launcher in launchers for rank in (0, 1)
    }
    assert all(offloaded > 0 for _, offloaded in reports.values())
