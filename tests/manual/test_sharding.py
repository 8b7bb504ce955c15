"""FSDP frees, refills and rebinds weights between the runs, and none is set back."""

import functools
import warnings

import torch
import torch.distributed as dist
import warm
from support import assert_same
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from ebbtide.activation_memory import checkpoint_wrapper, swap_wrapper


class Scaled(nn.Module):
    """It has a buffer, and a parameter of its own that an op saves."""

    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(256, 256), nn.Parameter(torch.rand(256))
        self.register_buffer("shift", torch.rand(256))

    def forward(self, x):
        return (self.linear(x + self.shift) * self.scale).tanh()


def newer(module):
    return fsdp.fully_shard(module, mesh=mesh())


def older(module, **options):
    cpu = torch.device("cpu")
    return fsdp.FullyShardedDataParallel(module, device_id=cpu, **options)


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,))


def weights_after_training(shard, wrap):
    torch.manual_seed(0)
    model = shard(nn.Sequential(*(wrap(Scaled()) for _ in range(3))))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        for _microbatch in range(2):
            model(torch.randn(16, 256, requires_grad=True)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [getattr(it, "_local_tensor", it).detach() for it in model.parameters()]


def compare_on_one_rank(rank, store):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    with_views = functools.partial(older, use_orig_params=True)
    for shard in (newer, older, with_views):
        expected = weights_after_training(shard, shard)
        for wrap in (
            lambda it, shard=shard: shard(checkpoint_wrapper(it)),
            lambda it, shard=shard: checkpoint_wrapper(shard(it)),
            lambda it, shard=shard: shard(swap_wrapper(it)),
        ):
            assert_same(weights_after_training(shard, wrap), expected)
    dist.destroy_process_group()


def test_two_ranks_train_as_without_the_wrappers(tmp_path):
    warm.run_python(f"""
        import torch.multiprocessing
        from manual.test_sharding import compare_on_one_rank

        torch.multiprocessing.start_processes(
            compare_on_one_rank, ({str(tmp_path / "store")!r},), 2, start_method="fork"
        )
    """)
