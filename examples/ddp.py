"""Train with DistributedDataParallel on the CPU, each rank under its own budget.

torchrun --standalone --nproc-per-node=2 examples/ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

from ebbtide import OffloadConfig, OffloadSession

MIB = 2**20
WIDTH = 128


def main() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(24))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank)

    # The budget is each rank's own. The cap is for all the ranks on a host.
    session = OffloadSession(
        OffloadConfig(max_resident_activation_mb=16, max_offload_activation_mb=1024)
    )
    for _ in range(5):
        batch = torch.randn(2048, WIDTH)
        with session:
            loss = nn.functional.mse_loss(model(batch), batch)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    stats = session.stats()
    # The newline is part of the text, so that the ranks' lines do not run together.
    print(
        f"rank {rank}: loss {loss.item():.4f}, "
        f"peak {stats.peak_resident_bytes / MIB:.0f} MiB "
        f"instead of {stats.unmanaged_peak_bytes / MIB:.0f}, "
        f"moved {(stats.offloaded_bytes + stats.recomputed_bytes) / MIB:.0f} MiB\n",
        end="",
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
