import sys
import threading

import pytest

from harmony_guard.serving.background import Background


def test_the_switch_interval_is_short_only_while_any_work_is_pending():
    usual, background, go = sys.getswitchinterval(), Background(), threading.Event()
    waiting = background.submit(go.wait)
    with pytest.raises(ZeroDivisionError):
        background.submit(lambda: 1 / 0).result()
    assert sys.getswitchinterval() < usual
    go.set()
    background._threads.shutdown()
    assert waiting.result() and sys.getswitchinterval() == pytest.approx(usual, abs=2e-6)
