"""Servers on which a redraw is not known to be safe. They mask every step, and say why."""

import json

import pytest

from tests import servers
from tests.engines.vllm.load import hot_turns, malformed

pytestmark = [pytest.mark.server, pytest.mark.slow]


class OwnScheduler:
    """No subclass of vLLM's, so nothing is known of how it preempts."""

    def __init__(self, **arguments):
        from vllm.v1.core.sched.scheduler import Scheduler

        self.stock = Scheduler(**arguments)

    def __getattr__(self, name):
        return getattr(self.stock, name)


CONNECTOR = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
FLAGS = {
    "kv_connector": ("--kv-transfer-config", json.dumps(CONNECTOR)),
    "custom_scheduler": ("--scheduler-cls", f"{__name__}.OwnScheduler", "--no-async-scheduling"),
}


@pytest.mark.parametrize("reason", FLAGS)
def test_turns_are_well_formed_with_no_preemption(reason):
    with servers.start(*servers.GUARD, *FLAGS[reason]) as server:
        assert malformed(hot_turns(server, 24, harmony_guard="off"))
        turns = hot_turns(server, 24)
        assert server.metric("vllm:num_preemptions_total") == 0
    assert not malformed(turns)
    reports = [turn["report"] for turn in turns]
    assert {(report["mask"], report["mask_reason"]) for report in reports} == {("always", reason)}
