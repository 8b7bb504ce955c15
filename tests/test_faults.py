"""Faults, each injected into a process of its own."""

import _thread
import contextlib
import ctypes
import functools
import gc
import inspect
import os
import queue
import resource
import signal
import stat
import subprocess
import sys
import threading
import warnings

import pytest
import torch
import warm
from support import (
    MIB,
    PLAIN,
    assert_same,
    batch,
    loss_of,
    mlp,
    moved_bytes,
    run_python,
    session,
    spill_files,
    status_mib,
    step,
    take_gradients,
)
from torch.utils.data import DataLoader

from ebbtide import OffloadWarning

PLANNERS = ["greedy", "overlap"]


def call(name, arguments):
    torch.set_num_threads(1)
    warnings.simplefilter("error", OffloadWarning)
    inspect.unwrap(globals()[name])(**arguments)


def script_for(function, **arguments):
    return f"import test_faults; test_faults.call({function.__name__!r}, {arguments})"


def in_own_process(test):
    @functools.wraps(test)
    def launch(**arguments):
        if mock := arguments.get("faulty_disk"):
            preload = f"{os.environ.get('LD_PRELOAD', '')} {mock}"
            environment = os.environ | {"LD_PRELOAD": preload}
            run_python(script_for(test, **arguments), env=environment)
            return
        assert warm.exit_code_of(call, test.__name__, arguments) == 0

    return launch


def usage():
    gc.collect()
    threads, files = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return status_mib("VmRSS"), threads, files


def assert_no_leak(before, after, slack_mib):
    """A new plan may take or give back one spill file."""
    memory, threads, files = (
        now - then for now, then in zip(after, before, strict=True)
    )
    assert memory < slack_mib and threads <= 0 and files <= 1, (before, after)


@contextlib.contextmanager
def one_warning(match):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(warning.message) for warning in caught]
    assert len(messages) == 1, messages
    assert match in messages[0], messages


def assert_steps_work(managed, model, expected):
    for _ in range(2):
        assert_same(step(managed, model), expected)
        stats = managed.stats()
        assert moved_bytes(stats) > 0, stats
        assert stats.peak_resident_bytes <= 8 * MIB, stats


def assert_activations_stay(cause, **settings):
    model = mlp()
    expected = step(PLAIN, model)
    for planner in PLANNERS:
        with pytest.raises(RuntimeError, match=cause):
            step(session(planner=planner, strict=True, **settings), model)
        model.zero_grad()
        managed = session(planner=planner, **settings)
        with one_warning(cause):
            for _ in range(3):
                assert_same(step(managed, model), expected)
    return managed, model, expected


@in_own_process
def test_a_full_host_cap_keeps_activations_resident():
    for cap_mb in [0, 4]:
        managed, _, _ = assert_activations_stay(
            "raise max_offload_activation_mb", max_offload_activation_mb=cap_mb
        )
        assert managed.stats().peak_resident_bytes > 8 * MIB


@in_own_process
def test_a_full_disk_keeps_activations_resident_until_it_has_room():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    training = assert_activations_stay("File too large")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_steps_work(*training)


@in_own_process
def test_failed_writes_keep_activations_resident(faulty_disk):
    disk = ctypes.CDLL(faulty_disk)
    for period in [1, 3]:
        disk.fail_writes(period)
        managed, model, expected = assert_activations_stay("Input/output error")
        disk.fail_writes(0)
        assert_steps_work(managed, model, expected)

    for planner in PLANNERS:
        replaying = session(planner=planner)
        assert_steps_work(replaying, model, expected)
        disk.fail_writes(2)
        with one_warning("Input/output error"):
            for _ in range(2):
                assert_same(step(replaying, model), expected)
        disk.fail_writes(0)


@in_own_process
def test_a_failed_read_is_an_error_from_backward(faulty_disk):
    disk, model = ctypes.CDLL(faulty_disk), mlp()
    expected = step(PLAIN, model)
    for planner, strict in [("greedy", True), ("overlap", False)]:
        managed = session(planner=planner, strict=strict)
        for mode in ["warmup", "replay"]:
            assert managed.mode == mode
            disk.fail_reads(1)
            cause = "cannot read back.*Input/output error"
            with pytest.raises(RuntimeError, match=cause), managed:
                loss_of(model).backward()
                pytest.fail("backward went on")
            disk.fail_reads(0)
            model.zero_grad()
            assert_steps_work(managed, model, expected)


@in_own_process
def test_a_short_read_is_an_error_even_after_later_writes(folder):
    model = mlp()
    for planner, warmups in [("greedy", 0), ("greedy", 1), ("overlap", 1)]:
        for cut_at in [6, 12]:
            managed = session(planner=planner, spill_dir=folder)
            for _ in range(warmups):
                step(managed, model)
            with pytest.raises(RuntimeError, match="cut short"), managed:
                hidden = model[:cut_at](batch())
                for file in spill_files(folder):
                    os.truncate(file, 4096)
                model[cut_at:](hidden).square().mean().backward()
                pytest.fail("backward went on")


def assert_says_once(cost, folder):
    model = mlp()
    expected = step(PLAIN, model)
    step(session(64, spill_dir=folder), model)
    for strict in [False, True]:
        with one_warning(cost):
            assert_steps_work(session(spill_dir=folder, strict=strict), model, expected)


@in_own_process
def test_tmpfs_works_and_says_once_what_it_costs():
    assert_says_once("is in RAM, so offloading frees no memory", "/dev/shm")


@in_own_process
def test_no_direct_io_works_and_says_once_what_it_costs(faulty_disk, folder):
    assert ctypes.CDLL(faulty_disk).refuse_direct_io() == 0
    assert_says_once("has no direct I/O", folder)


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


def fail():
    raise KeyError


@pytest.mark.parametrize("phase", ["forward", "backward"])
@in_own_process
def test_ctrl_c_and_exceptions_propagate_and_leak_nothing(phase):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = mlp()
    expected = step(PLAIN, model)

    def broken_step(managed, strike, error):
        with pytest.raises(error), managed:
            hidden = model[:8](batch())
            if phase == "forward":
                strike()
            hidden.register_hook(lambda _: strike())
            model[8:](hidden).square().mean().backward()
        assert model[0][0].weight.grad is None, "backward went on"
        model.zero_grad()

    for strike, error in [(interrupt, KeyboardInterrupt), (fail, KeyError)]:
        managed = session(strict=True)
        for mode in ["warmup", "replay"]:
            broken_step(managed, strike, error)
            assert managed.mode == mode
            assert_steps_work(managed, model, expected)
        before = usage()
        for _ in range(4):
            broken_step(managed, strike, error)
        assert_steps_work(managed, model, expected)
        assert_no_leak(before, usage(), slack_mib=8)


@in_own_process
def test_ctrl_c_at_any_moment_leaves_the_session_usable():
    model, managed = mlp(), session()
    expected = step(PLAIN, model)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for milliseconds in range(1, 200, 29):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, milliseconds / 1000)
            while True:
                step(managed, model)
        model.zero_grad()
        assert_same(step(managed, model), expected)


@in_own_process
def test_ctrl_c_during_the_last_operator_of_a_step_still_leaves_the_session():
    class Interrupting:
        # Python looks for signals after a call, but not after an operator.
        __neg__ = _thread.interrupt_main

    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, managed = mlp(), session()
    with pytest.raises(KeyboardInterrupt):
        with managed:
            loss_of(model).backward()
            _ = -Interrupting()
        gc.collect()
    assert managed.get_active() is None
    assert_steps_work(managed, model, take_gradients(model))


def spill_and_wait(folder):
    os.umask(0)
    with session(spill_dir=folder):
        loss = loss_of(mlp())
        print("spilled", flush=True)
        sys.stdin.read()
        loss.backward()


def test_spill_files_are_private_and_go_with_a_killed_process(folder):
    command = [sys.executable, "-c", script_for(spill_and_wait, folder=folder)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=warm.TESTS, text=True, **pipes) as child:
        assert child.stdout.readline() == "spilled\n"
        files = [file.stat() for file in spill_files(folder, child.pid)]
        child.kill()
    assert child.returncode == -signal.SIGKILL
    assert {(stat.S_IMODE(file.st_mode), file.st_nlink) for file in files} == {
        (0o600, 0)
    }
    assert os.listdir(folder) == []


class Computed(torch.utils.data.Dataset):
    """Its workers allocate, and run autograd."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        data = batch().requires_grad_()
        (data + index).sin().sum().backward()
        return data.grad, os.getpid()


def forked_loader(**options):
    forking = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    return DataLoader(Computed(), batch_size=None, **forking, **options)


@in_own_process
def test_workers_forked_inside_a_step():
    model, managed = mlp(), session(16)

    def program(scope):
        with scope:
            loss = loss_of(model)
            for data, _ in forked_loader():
                loss = loss + model[0](data).mean()
            loss.backward()
        return take_gradients(model)

    expected = program(PLAIN)
    for _ in range(3):
        assert_same(program(managed), expected)
        assert moved_bytes(managed.stats()) > 0


@in_own_process
def test_workers_do_not_keep_a_closed_sessions_disk_space(folder):
    managed, loader = session(spill_dir=folder), forked_loader(persistent_workers=True)
    step(managed, mlp())
    *_, (_, worker) = loader
    inherited = spill_files(folder, worker)
    assert sum(file.stat().st_size for file in inherited) >= 16 * MIB
    managed.close()
    assert sum(file.stat().st_size for file in inherited) == 0


@in_own_process
def test_other_threads_train_and_drop_graphs_during_steps():
    model, managed = mlp(), session(12)
    expected = step(PLAIN, model)
    graphs, finished = queue.Queue(), []

    def train(scope):
        for _ in range(4):
            assert_same(step(scope, copies.pop()), expected)
        finished.append(scope)

    def drop_graphs():
        while graphs.get() is not None:
            pass
        finished.append(graphs)

    copies = [mlp() for _ in range(8)]
    threads = [
        threading.Thread(target=train, args=[PLAIN]),
        threading.Thread(target=train, args=[session(12)]),
        threading.Thread(target=drop_graphs),
    ]
    # Threads share one heap, so each may push the others over their budgets.
    warnings.simplefilter("ignore")
    for thread in threads:
        thread.start()
    for _ in range(4):
        with managed:
            graphs.put(loss_of(model))
            loss_of(model).backward()
        assert_same(take_gradients(model), expected)
        assert moved_bytes(managed.stats()) > 0
    graphs.put(None)
    for thread in threads:
        thread.join()
    assert len(finished) == len(threads)


ENDINGS = {
    "after_a_step": "with managed: loss = loss_of(model)",
    "inside_a_step": "managed.__enter__(); loss = loss_of(model)",
    "after_a_thread_ended_inside_a_step": """
graphs = []
thread = threading.Thread(
    target=lambda: graphs.append((managed.__enter__(), loss_of(model)))
)
thread.start()
thread.join()
graphs[0][1].backward()""",
    "beside_a_daemon_thread": """
stepped = threading.Event()
def keep_a_graph():
    with managed:
        loss = loss_of(model)
        stepped.set()
        threading.Event().wait()
threading.Thread(target=keep_a_graph, daemon=True).start()
stepped.wait()""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_interpreter_exits_with_a_live_graph(ending):
    source = f"""
import threading
from support import *
torch.set_num_threads(1)
model, managed = mlp(), session()
step(managed, model)
assert moved_bytes(managed.stats()) > 0
{ENDINGS[ending]}
raise SystemExit(7)
"""
    result = run_python(source, check=False)
    assert (result.returncode, result.stderr) == (7, "")


@in_own_process
def test_memory_threads_and_files_stay_flat_over_2000_steps():
    model, managed = mlp(depth=2, width=32), session(0.2, min_storage_bytes=0)

    def train(steps):
        for _ in range(steps):
            with managed:
                model(batch(256, width=32)).square().mean().backward()
            model.zero_grad()
            assert moved_bytes(managed.stats()) > 0
        return usage()

    assert_no_leak(train(200), train(2000), slack_mib=1)
