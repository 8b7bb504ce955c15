"""Two ranks under torchrun, over gloo on loopback, each with its own settings."""

import json
import re

import pytest
import warm
from support import MIB, ROOT, batch, mlp, session

from ebbtide import OffloadConfig

# Port 0 is any free port, so launches can run side by side.
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0"]
VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def torchrun(*command):
    """Its ranks are forked, and so import nothing again."""
    warm.python(*TORCHRUN, "--start-method=fork", "--run-path", *command, **VARIABLES)


def test_ranks_that_plan_differently_keep_their_bits_and_share_the_host(tmp_path):
    torchrun(ROOT / "tests" / "programs" / "ranks.py", tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]

    for program in ["ddp", "fsdp2", "tensor_parallel", "pipeline"]:
        first, second = (rank[program] for rank in ranks)
        assert first["offloaded_bytes"] != second["offloaded_bytes"], program
        for run in (first, second):
            assert set(run["same_bits"]) == {True}, program
            assert run["offloaded_bytes"] > 0, program
            assert run["replayed"], program
            assert run["peak_resident_bytes"] <= run["budget_mb"] * MIB, program
            assert run["warnings"] == [], program

    for rank in ranks:
        assert set(rank["capped"]["same_bits"]) == {True}
        (warning,) = rank["capped"]["warnings"]
        assert "cap of 2 MiB" in warning
        assert "2 ranks share the cap" in warning
        assert rank["share_of_disk"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("program", "limit_mib"), [("ddp", 128), ("fsdp2", 96)])
def test_ranks_whose_state_does_not_fit(program, limit_mib, tmp_path):
    script = ROOT / "tests" / "programs" / "state_ranks.py"
    torchrun(script, tmp_path, program, str(limit_mib))
    for rank in (0, 1):
        run = json.loads((tmp_path / f"{rank}.json").read_text())
        assert run["same_bits"] and run["offloaded"] > 0
        assert run["peak"] <= limit_mib + 8


def test_reruns_never_read_what_a_collective_has_written(tmp_path):
    torchrun(ROOT / "tests" / "programs" / "rerun_ranks.py", tmp_path)
    for rank in (0, 1):
        runs = json.loads((tmp_path / f"{rank}.json").read_text())
        for name in ["activation", "bias", "fsdp2"]:
            assert runs[name]["rerunnable"] == [False], name
        for name in ["activation", "late activation", "bias"]:
            assert runs[name]["offloaded_bytes"] >= 12 * MIB, name
        for name in ["late bias", "fsdp2"]:
            assert runs[name]["recomputed_bytes"] > 0, name


def test_ranks_rerun_different_blocks_and_no_collective(tmp_path):
    torchrun(ROOT / "tests" / "programs" / "block_ranks.py", tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    for name in ["Replicated", "Sharded", "ShardedAndCompiled"]:
        first, second = (rank[name] for rank in ranks)
        assert first["recomputed_bytes"] > 0, name
        assert first["offloaded_bytes"] == second["offloaded_bytes"] == 0, name
        # The compiler's own memory counts against each rank's budget, and varies.
        if name != "ShardedAndCompiled":
            assert first["recomputed_bytes"] > second["recomputed_bytes"], name
    for name in ["ShardedWithin", "Reducing", "ReducingFunctionally"]:
        stats = ranks[0][name]
        assert stats["offloaded_bytes"] + stats["trial_bytes"] >= 18 * MIB, name
        assert stats["recomputed_bytes"] < 6 * MIB, name


def test_the_example_offloads_on_every_rank():
    output = warm.python(*TORCHRUN, ROOT / "examples" / "ddp.py", **VARIABLES).stdout
    reports = re.findall(r"rank (\d): .* peak (\d+) MiB .* moved (\d+) MiB", output)
    assert sorted(rank for rank, _, _ in reports) == ["0", "1"]
    for _, peak, moved in reports:
        assert int(peak) <= 16
        assert int(moved) > 0


@pytest.mark.parametrize(
    ("environment", "ranks"),
    [
        ("SLURM_STEP_TASKS_PER_NODE=2(x3),4 SLURM_NODEID=3", 4),
        ("SLURM_TASKS_PER_NODE=4 SLURM_NTASKS=4 SLURM_NODEID=0", 1),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4 LOCAL_WORLD_SIZE=2", 2),
    ],
)
def test_ranks_are_counted_at_the_first_step(monkeypatch, environment, ranks):
    class CapReader:
        def build(self, trace, limits):
            raise LookupError(limits.host_cap_bytes)

    managed = session(planner=CapReader(), max_offload_activation_mb=256)
    for pair in environment.split():
        monkeypatch.setenv(*pair.split("="))
    with pytest.raises(LookupError, match=f"^{256 * MIB // ranks}$"), managed:
        mlp()(batch()).sum().backward()


@pytest.mark.parametrize("value", ["0", "-2", "1.5", "two", ""])
def test_a_bad_count_of_ranks_is_refused(monkeypatch, value):
    earlier, message = session(), f'LOCAL_WORLD_SIZE is "{value}"; set it to'
    monkeypatch.setenv("LOCAL_WORLD_SIZE", value)
    with pytest.raises(ValueError, match=message):
        OffloadConfig(8)
    with pytest.raises(ValueError, match=message), earlier:
        pass
