"""Compare programs on a machine whose speed swings: they take turns at it, 20 ms or so at a time.

Each has the whole machine in its turn, and is stopped in between, with all of its processes. So
all meet the same swings, which runs one after the other do not. Time them by `clock`.
"""

import multiprocessing
import os
import random
import signal
import time

_SLICE_SECONDS = (0.01, 0.03)
"""Drawn at random, so that nothing periodic on the machine always meets the same program."""
_FORK = multiprocessing.get_context("fork")
_stopped_seconds = _FORK.RawValue("d")


def clock():
    """Seconds that pass only while this program may run. Forked processes share it."""
    return time.perf_counter() - _stopped_seconds.value


def sleep_until(moment):
    while (left := moment - clock()) > 0:
        time.sleep(left)


class Program:
    """A process group that calls `start()`, and then keeps what that gave for its jobs."""

    def __init__(self, start):
        self._stopped_seconds, self._stopped_at = _FORK.RawValue("d"), time.perf_counter()
        self._pipe, far_end = _FORK.Pipe()
        self._process = _FORK.Process(target=self._serve, args=(start, far_end))
        self._process.start()
        os.setpgid(self._process.pid, self._process.pid)
        far_end.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()

    def _serve(self, start, pipe):
        global _stopped_seconds
        _stopped_seconds = self._stopped_seconds
        self._pipe.close()
        job, state = pipe.recv(), start()
        while True:
            pipe.send(job(state))
            job = pipe.recv()

    def _run_slice(self):
        """Returns whether the job has ended."""
        self._stopped_seconds.value += time.perf_counter() - self._stopped_at
        os.killpg(self._process.pid, signal.SIGCONT)
        has_ended = self._pipe.poll(random.uniform(*_SLICE_SECONDS))
        os.killpg(self._process.pid, signal.SIGSTOP)
        self._stopped_at = time.perf_counter()
        return has_ended


def take_turns(programs, jobs):
    """Have each program call its job, and return their results."""
    for program, job in zip(programs, jobs, strict=True):
        program._pipe.send(job)
    running = programs
    while running := [program for program in running if not program._run_slice()]:
        pass
    return [program._pipe.recv() for program in programs]
