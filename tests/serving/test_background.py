import asyncio
import sys
import threading
from concurrent.futures import Future

import pytest

from harmony_guard.cancellation import Cancelled
from harmony_guard.serving.background import Background, run
from tests.prompting.cases import HELLO, prompt_of


def test_the_switch_interval_is_short_only_while_any_work_is_pending():
    usual, background, go = sys.getswitchinterval(), Background(), threading.Event()
    waiting = background.submit(go.wait)
    with pytest.raises(ZeroDivisionError):
        background.submit(lambda: 1 / 0).result()
    assert sys.getswitchinterval() < usual
    go.set()
    background._threads.shutdown()
    assert waiting.result() and sys.getswitchinterval() == pytest.approx(usual, abs=2e-6)


def test_rendering_ends_once_its_caller_has_left():
    began, left, ended = threading.Event(), threading.Event(), Future()

    def work():
        began.set()
        left.wait()
        try:
            ended.set_result(prompt_of([HELLO]).tokens)
        except Cancelled as error:
            ended.set_result(error)

    async def leave():
        caller = asyncio.create_task(run(work))
        await asyncio.to_thread(began.wait)
        caller.cancel()
        await asyncio.wait([caller])

    asyncio.run(leave())
    left.set()
    assert isinstance(ended.result(30), Cancelled)


def test_no_other_work_queues_behind_compiles():
    background, go = Background(), threading.Event()
    compiles = [background.submit(go.wait, compiles=True) for _ in range(40)]
    try:
        assert background.submit(lambda: 7).result(timeout=60) == 7
    finally:
        go.set()
    assert all(each.result() for each in compiles)
