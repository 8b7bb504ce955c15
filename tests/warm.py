"""New processes that are forked from a server, which has imported the large libraries.

Those imports take longer than most tests. The server has never had a session. A test
needs a real start instead if it looks at imports, at the exit, or at variables that are
read at start-up.
"""

import functools
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import torch

TESTS = Path(__file__).parent
TIMEOUT_SECONDS = 300


@functools.cache
def processes():
    """A context of `multiprocessing`."""
    forkserver.set_forkserver_preload(["preloaded"])
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path, CUDA_VISIBLE_DEVICES=""):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def exit_code_of(function, *arguments, context=None, timeout=TIMEOUT_SECONDS):
    """Calls it in a new process, which is a warm one unless `context` is given."""
    process = (context or processes()).Process(target=function, args=arguments)
    process.start()
    process.join(timeout)
    process.kill()
    process.join()
    return process.exitcode


def interpret(arguments, variables, outputs):
    for stream, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(variables)
    if "OMP_NUM_THREADS" in variables:
        torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    os.chdir(TESTS)
    multiprocessing.set_start_method(None, force=True)
    match arguments:
        case ["-c", source]:
            exec(textwrap.dedent(source), {"__name__": "__main__"})
        case ["-m", module, *rest]:
            sys.argv[1:] = rest
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *rest]:
            sys.argv[1:] = rest
            sys.path.insert(0, os.path.dirname(script))
            runpy.run_path(script, run_name="__main__")


def python(*arguments, check=True, **variables):
    """Runs `python` with these arguments in this folder."""
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as errors:
        task = list(map(str, arguments)), variables, [out.name, errors.name]
        code = exit_code_of(interpret, *task)
        texts = out.read().decode(), errors.read().decode()
    assert not check or code == 0, "".join(texts)
    return subprocess.CompletedProcess(arguments, code, *texts)


def run_python(source):
    return python("-c", source)
