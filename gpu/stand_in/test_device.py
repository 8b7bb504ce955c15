"""The test device is as unforgiving as the other tests rely on."""

import threading

import driver
import programs
import torch
from driver import Engine
from streams import fork, side


def test_it_computes_what_the_cpu_does():
    def gradients(device):
        torch.manual_seed(0)
        model = programs.small_llama()
        (tokens,) = model.batch()
        model.to(device)(tokens.to(device)).backward()
        return [weight.grad.cpu() for weight in model.parameters()]

    assert all(map(torch.equal, gradients("cpu"), gradients("cuda")))


def test_backward_has_its_own_thread_and_the_host_runs_ahead():
    threads = []
    loss = programs.loss_of(programs.residual().cuda())
    issued = torch.cuda.current_stream().record_event()
    loss.register_hook(lambda _: threads.append(threading.get_ident()))
    loss.backward()
    assert threads and threads != [threading.get_ident()]
    assert not issued.query()


def test_a_block_that_is_freed_under_another_stream_is_poison():
    block = torch.ones(1024, device="cuda")
    fork(side())
    with side():
        late_read = block.clone()
    del block
    torch.cuda.current_stream().synchronize()
    side().synchronize()
    assert late_read.cpu().isnan().all()


def test_an_early_engine_does_not_wait_for_the_host():
    driver.reschedule(driver.early(Engine.COMPUTE))
    torch.ones(1024, device="cuda")
    assert torch.cuda.current_stream().record_event().query()
