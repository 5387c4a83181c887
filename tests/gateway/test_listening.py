import asyncio
import gc
import weakref

from sapwood.gateway import listening


class Cycle:
    def __init__(self):
        self.itself = self


async def test_dead_cycles_are_freed_though_too_few_to_set_off_a_collection(monkeypatch):
    monkeypatch.setattr(listening, "SWEEP_SECONDS", 0.01)
    before, freed = gc.get_threshold(), asyncio.Event()
    async with listening.listening(lambda *_: None, "127.0.0.1", 0):
        weakref.finalize(Cycle(), freed.set)
        await asyncio.wait_for(freed.wait(), 20)
    assert gc.get_threshold() == before
