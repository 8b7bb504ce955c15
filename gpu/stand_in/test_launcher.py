"""`ebbtide run` and `ebbtide.enable` on a GPU, for programs that know of neither."""

import re
import textwrap

import launch
from test_other_setups import run


def launched(source, *options, **machine):
    variables = launch.environment(values=False, **machine)
    program = ("-c", textwrap.dedent(source))
    return run("-m", "ebbtide", "run", *options, *program, env=variables)


def test_an_unedited_llama_trains_on_a_card_that_is_smaller_than_its_state():
    variables = launch.environment(800, values=False)
    said = run("-m", "ebbtide", "run", "full_card.py", "plain", env=variables)
    assert said.count("so tensors now move from cuda:0 to host memory") == 1
    assert len(re.findall(r"step \d+: \d+ MiB reserved", said)) == 12


def test_a_model_that_was_tried_on_the_cpu_keeps_its_bits_on_the_gpu():
    program = "import sys; sys.path += ['..']; import processes as it; "
    run("-c", program + "it.steps_are_found('cuda')", env=launch.environment())


def test_a_forked_child_may_start_cuda_and_choose_its_gpu():
    source = """
        import multiprocessing, torch

        def train():
            torch.cuda.set_device(1)
            layers = (torch.nn.Linear(2048, 2048, device="cuda") for _ in range(40))
            model = torch.nn.Sequential(*layers)
            model(torch.ones(64, 2048, device="cuda")).sum().backward()
            print("reserved", torch.cuda.max_memory_reserved() >> 20)

        multiprocessing.get_context("fork").Process(target=train).start()
    """
    said = launched(source, "--device=cuda", "--max-memory=300MiB", devices=2)
    assert int(re.search(r"reserved (\d+)", said)[1]) <= 300


def test_a_model_too_large_for_the_card_may_come_after_small_ones():
    source = """
        import torch
        from torch.nn import Linear

        def grow():
            large = [Linear(2048, 2048, device="cuda") for _ in range(40)]
            print("built", len(large))

        def train(device):
            model = Linear(256, 256, device=device)
            for _ in range(6):
                model(torch.ones(256, 256, device=device)).sum().backward()
    """
    for device in ("cpu", "cuda"):
        program = f"{textwrap.dedent(source)}train('{device}'); grow()"
        assert "built 40" in launched(program, card_mib=400)


def test_a_strict_run_may_train_on_the_cpu_beside_a_gpu():
    source = """
        import ebbtide, torch
        session = ebbtide.enable(ebbtide.OffloadConfig(strict=True))
        model = torch.nn.Linear(256, 256)
        for _ in range(3):
            model(torch.ones(256, 256)).sin().sum().backward()
        print("replayed:", session.stats().replayed)
    """
    assert "replayed: True" in launched(source)


def test_the_op_in_which_a_step_begins_keeps_its_operands():
    source = """
        import torch
        weight = torch.nn.Parameter(torch.ones(1, 1 << 22, device="cuda"))
        row = torch.ones(1, 1 << 22, device="cuda")
        for step in range(5):
            product = row.expand(2, -1) * weight
            # A step of a new kind makes the next one a watched one.
            (product.sin().cos() if step == 4 else product).sum().backward()
        del product
        weight.grad, address = None, torch._C._data_address(weight)
        product = row.expand(62, -1) * weight
        print("has stayed:", address == torch._C._data_address(weight))
    """
    assert "has stayed: True" in launched(source, "--max-memory=1000MiB")


def test_a_graph_may_be_captured_after_a_warm_up_call():
    source = """
        import torch
        model = torch.nn.Linear(256, 256, device="cuda")
        rows = torch.ones(256, 256, device="cuda")
        warm_up = model(rows)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(rows).tanh()
        print("captured")
    """
    assert "captured" in launched(source)
