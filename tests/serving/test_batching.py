import asyncio

from memcap_ray.serving import batching
from memcap_ray.serving.batching import Batcher


def test_clients_that_started_apart_come_to_share_one_batch(monkeypatch):
    monkeypatch.setattr(batching, "WAIT_SHARE", 1000)  # so that a busy machine changes nothing
    sizes = []

    async def main():
        begun = asyncio.Event()

        async def work(jobs):
            begun.set()
            sizes.append(len(jobs))
            await asyncio.sleep(0.02)
            return [-job for job in jobs]

        batcher = Batcher(work, 4)

        async def client(number, turns):
            if number:
                await begun.wait()
            return [await batcher.submit(number) for _ in range(turns)]

        return await asyncio.gather(client(0, 3), *(client(number, 2) for number in (1, 2, 3)))

    assert asyncio.run(main()) == [[0] * 3, [-1] * 2, [-2] * 2, [-3] * 2]
    assert sizes == [1, 4, 4]


def test_an_abandoned_request_is_dropped_and_a_failed_batch_stops_no_later_one():
    seen = []

    async def work(jobs):
        seen.append(jobs)
        return [1 / job for job in jobs]

    async def main():
        batcher = Batcher(work, 2)
        tasks = [asyncio.create_task(batcher.submit(job)) for job in (9, 0, 1, 2)]
        await asyncio.sleep(0)
        tasks[0].cancel()
        return await asyncio.gather(*tasks[1:], return_exceptions=True)

    first, second, third = asyncio.run(main())
    assert (type(first), type(second), third, seen) == (ZeroDivisionError, ZeroDivisionError, 0.5, [[0, 1], [2]])
