"""Who may send a request to llama.cpp, and when."""

import asyncio
from contextlib import AsyncExitStack

from harmony_guard.gateway.leases import OwnCaches, Salts, SharedCache

LONG = list(range(1000))


async def has_come(task):
    for _ in range(10):
        await asyncio.sleep(0)
    return task.done()


def test_a_turn_takes_the_free_slot_that_holds_most_of_its_prompt():
    slots = OwnCaches(2, Salts())

    async def slot_for(prompt):
        async with slots.lease(prompt) as lease:
            lease.note_streaming()
            return (await lease.next_request())["id_slot"]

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
                lease.note_streaming()
            return fields["cache_prompt"]

    async def scenario():
        return [await reuses("a"), await reuses("a"), await reuses("b", False), await reuses("b")]

    assert asyncio.run(scenario()) == [False, True, False, False]


def test_turns_stream_side_by_side_but_go_back_in_a_shared_cache_alone():
    parked = []

    async def until_idle():
        return True

    async def park():
        parked.append(True)

    cache = SharedCache(4, Salts(), until_idle, park)

    async def begin(prompt):
        stack = AsyncExitStack()
        lease = await stack.enter_async_context(cache.lease(prompt))
        fields = await lease.next_request()
        lease.note_streaming()
        return lease, stack.aclose, fields["cache_prompt"]

    async def scenario():
        first, end_first, first_reuses = await begin(LONG)
        second, end_second, second_reuses = await begin([1, 2])
        assert (first_reuses, second_reuses) == (True, False)

        redraw = asyncio.create_task(first.next_request())
        newcomer = asyncio.create_task(begin([3]))
        assert not await has_come(redraw)
        abandoned = asyncio.create_task(second.next_request())
        assert await redraw == await first.next_request() == {"cache_prompt": True}
        assert len(parked) == 1 and not await has_come(newcomer)
        abandoned.cancel()
        await end_second()
        first.note_streaming()
        _, end_newcomer, _ = await newcomer

        alike = asyncio.create_task(begin([*LONG, 1]))
        await end_newcomer()
        assert not await has_come(alike)
        assert await first.next_request() == {"cache_prompt": True}  # Not behind `alike`.
        first.note_streaming()
        _, end_unlike, _ = await begin([4])
        await end_first()
        assert not await has_come(alike)
        await end_unlike()
        lease, end, reuses = await alike
        await lease.next_request()
        await end()
        assert reuses and len(parked) == 2

    asyncio.run(asyncio.wait_for(scenario(), 60))
