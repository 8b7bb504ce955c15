"""Runs a variant in a process of its own, one measurement at a time."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection
from typing import Generic, TypeVar
from unittest import mock

Measurement = TypeVar("Measurement")
Measuring = Callable[[], Generator[Measurement, None, None]]

# Only a new interpreter reads malloc's settings.
PROCESSES = multiprocessing.get_context("spawn")


def serve(measuring: Measuring[Measurement], parent: Connection) -> None:
    # It ends with its parent, but a workload may still start loaders of its own.
    multiprocessing.current_process().daemon = False
    with contextlib.closing(measuring()) as measurements:
        while parent.recv():
            parent.send(next(measurements))


class Apart(Generic[Measurement]):
    """A generator that runs in another process, with these environment variables."""

    def __init__(self, measuring: Measuring[Measurement], env: dict[str, str]) -> None:
        self.measuring = measuring
        self.child, parent = PROCESSES.Pipe()
        task = measuring, parent
        self.process = PROCESSES.Process(target=serve, args=task, daemon=True)
        with mock.patch.dict(os.environ, env), parent:
            self.process.start()

    def measure(self) -> Measurement:
        try:
            self.child.send(True)
            return self.child.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            sys.exit(f"{self.measuring} stopped with status {self.process.exitcode}")

    def close(self) -> None:
        self.child.send(False)
        self.process.join()
