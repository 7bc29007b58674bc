"""Who may send a request to llama.cpp, and when."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from prometheus_client import REGISTRY

from harmony_guard.gateway import shared_cache
from harmony_guard.gateway.leases import OwnCaches, Salts
from harmony_guard.gateway.shared_cache import SharedCache

LONG = list(range(1000))
WAITING = "harmony_guard_gateway_waiting_turns"


async def has_come(task):
    for _ in range(10):
        await asyncio.sleep(0)
    return task.done()


async def reuses(lease):
    fields = await lease.next_request()
    lease.note_begun()
    return fields["cache_prompt"]


def test_a_turn_takes_the_free_slot_that_holds_most_of_its_prompt():
    slots = OwnCaches(2, Salts())

    async def slot_for(prompt):
        async with slots.lease(prompt) as lease:
            fields = await lease.next_request()
            lease.note_begun()
            return fields["id_slot"]

    async def scenario():
        prompts = (LONG, [*LONG[:9], 7], [*LONG, 1], [5])
        assert [await slot_for(prompt) for prompt in prompts] == [0, 1, 0, 1]
        async with slots.lease(LONG):
            async with slots.lease(LONG):
                third = asyncio.create_task(slot_for(LONG))
                assert not await has_come(third)
            assert await third == 1

    asyncio.run(scenario())


def test_a_turn_that_never_reached_the_engine_does_not_inherit_a_slots_cache():
    slots = OwnCaches(1, Salts())

    async def reuses(salt, is_served=True):
        async with slots.lease(LONG, salt) as lease:
            fields = await lease.next_request()
            if is_served:
                lease.note_begun()
            return fields["cache_prompt"]

    async def scenario():
        return [await reuses("a"), await reuses("a"), await reuses("b", False), await reuses("b")]

    assert asyncio.run(scenario()) == [False, True, False, False]


def test_no_slot_is_trusted_while_a_request_may_go_to_any_or_just_after():
    slots = OwnCaches(1, salts := Salts())

    async def turn():
        async with slots.lease(LONG, "a") as lease:
            return await reuses(lease)

    def twice():
        return [asyncio.run(turn()) for _ in range(2)]

    assert twice() == [False, True]
    with salts.roaming():
        assert twice() == [False, False]
    assert twice() == [False, True]


def test_nor_by_a_redraw_after_such_a_request():
    slots = OwnCaches(1, salts := Salts())

    async def scenario():
        async with slots.lease(LONG, "a") as lease:
            first = await reuses(lease), await reuses(lease)
            with salts.roaming():
                pass
            return *first, await reuses(lease), await reuses(lease)

    assert asyncio.run(scenario()) == (False, True, False, True)


class Shared:
    """A shared cache, and what it has asked of its server."""

    def __init__(self, slots=4, context=9999):
        self.asked, self.turns, self.is_busy = [], [], False
        self.salts = Salts()
        self.cache = SharedCache(slots, context, self.salts, self.until_busy, self.park)

    async def until_busy(self, most):
        self.asked.append(most())
        while self.is_busy:
            await asyncio.sleep(0.001)
        return True

    async def park(self):
        self.asked.append("park")

    async def begin(self, prompt, is_answered=True):
        stack = AsyncExitStack()
        lease = await stack.enter_async_context(self.cache.lease(prompt))
        turn = SimpleNamespace(end=stack.aclose, lease=lease)
        self.turns.append(turn)  # Or the garbage collector would end it.
        turn.reuses = (await lease.next_request())["cache_prompt"]
        if is_answered:
            lease.note_begun()
        return turn

    async def redraw(self, turn):
        return await reuses(turn.lease)


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario(), 60))


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(shared_cache, "_PATIENCE", 600)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(shared_cache, "_PATIENCE", 0.05)


def test_a_turn_waits_for_others_under_two_seconds_in_all():
    async def scenario():
        loop, now = asyncio.get_running_loop(), [0.0]

        async def tick():
            while True:
                now[0] += 0.001
                await asyncio.sleep(0)

        shared, clock = Shared(), asyncio.create_task(tick())
        with patch.object(loop, "time", lambda: now[0]), patch("time.monotonic", lambda: now[0]):
            loading = await shared.begin(LONG, is_answered=False)
            turn = await shared.begin(LONG)
            await loading.end()
            shared.is_busy = True
            assert not any([turn.reuses, *[await shared.redraw(turn) for _ in range(9)]])
        clock.cancel()
        assert 1.5 < now[0] < 2

    asyncio.run(scenario())


def test_a_turn_that_was_crowded_out_goes_on_alone_once():
    async def scenario():
        shared, crowded = Shared(), RuntimeError("500: Context size has been exceeded.")
        first, second = await shared.begin([1]), await shared.begin([2])
        assert not await first.lease.recovers(RuntimeError("it broke off"))
        back = [asyncio.create_task(each.lease.recovers(crowded)) for each in (first, second)]
        assert await back[0] and not await has_come(back[1])
        assert not await first.lease.recovers(crowded)
        await first.end()
        assert await back[1]

    run(scenario)


def test_small_turns_do_not_keep_a_large_one_out_for_ever():
    async def scenario():
        shared = Shared(context=1050)
        older, large = await shared.begin([1]), asyncio.create_task(shared.begin(LONG))
        assert not await has_come(large)
        newer = await shared.begin([2])
        await older.end()
        newest = asyncio.create_task(shared.begin([3]))
        assert not await has_come(newest)
        await newer.end()
        assert await has_come(large) and not await has_come(newest)

    run(scenario)


def test_a_turn_uses_a_shared_cache_alone_and_nobody_waits_for_one_that_waits(patient):
    async def scenario():
        shared = Shared()
        first = await shared.begin(LONG)
        alike = [asyncio.create_task(shared.begin([*LONG, n])) for n in range(2)]
        assert first.reuses and not await has_come(alike[0]) and await shared.redraw(first)
        for prompt in ([3], LONG[::-1]):
            other = await shared.begin(prompt)
            assert not (other.reuses or await shared.redraw(first) or await shared.redraw(other))
            await other.end()
        assert await shared.redraw(first) and await shared.redraw(first)
        assert shared.asked.count("park") == 1
        for waiting in alike:
            assert not await has_come(waiting)
            await first.end()
            first = await waiting
            assert first.reuses and shared.asked.count("park") == 1

    run(scenario)


def test_among_salts_a_redraw_does_not_search_what_another_turn_has_left(patient):
    async def scenario():
        shared = Shared()
        shared.salts.add("a")
        shared.salts.add("b")
        turn = await shared.begin(LONG)
        assert not turn.reuses and await shared.redraw(turn)
        await (await shared.begin(LONG)).end()
        assert not await shared.redraw(turn) and await shared.redraw(turn)
        assert await turn.lease.recovers(RuntimeError("Context size has been exceeded"))
        assert not await shared.redraw(turn)

    run(scenario)


def test_a_turn_waits_once_and_then_computes_its_prompt_again(impatient):
    async def scenario():
        shared = Shared()
        await shared.begin(LONG)
        alike = await shared.begin(LONG)
        redraw = asyncio.create_task(shared.redraw(alike))
        assert await has_come(redraw) and not (alike.reuses or await redraw)

    run(scenario)


def test_so_it_does_beside_a_client_that_is_not_the_gateways(impatient):
    async def scenario():
        shared = Shared()
        shared.is_busy = True
        turn = await shared.begin(LONG)
        assert not (turn.reuses or await shared.redraw(turn)) and shared.asked == [0]

    run(scenario)


def test_nothing_overtakes_a_request_that_is_about_to_use_the_cache(patient):
    async def scenario():
        shared = Shared()
        first = await shared.begin(LONG, is_answered=False)
        second = asyncio.create_task(shared.begin([1]))
        assert first.reuses and not await has_come(second)
        first.lease.note_begun()
        await (await second).end()

        shared.is_busy = True  # With its dropped stream. So another turn gets in first.
        redraw = asyncio.create_task(shared.redraw(first))
        assert not await has_come(redraw)
        await shared.begin([2])
        shared.is_busy = False
        assert not await redraw

    run(scenario)


@pytest.mark.parametrize("limit", [{"slots": 2}, {"context": 1500}])
def test_a_turn_waits_for_a_slot_and_for_room_in_the_context(impatient, limit):
    async def scenario():
        shared = Shared(**limit)
        first, _ = await shared.begin(LONG), await shared.begin([1])
        left, late = (asyncio.create_task(shared.begin(LONG[::-1])) for _ in range(2))
        await asyncio.sleep(0.1)
        assert not late.done() and REGISTRY.get_sample_value(WAITING) == 2
        left.cancel()
        assert not await shared.redraw(first)
        # Two copies of its prompt must not overflow the context.
        assert shared.asked[-1] == 1
        await first.end()
        await late
        assert REGISTRY.get_sample_value(WAITING) == 0

    run(scenario)
