"""A reader for a slow service. While one request waits, the loader has others in flight."""

import asyncio

import numpy as np

from headrace.stages import Loader


class Spectra:
    """A reader needs a length and a way to get a sample, and no base class."""

    async_library = "asyncio"  # without this, its coroutines run on Trio

    def __len__(self) -> int:
        return 1024

    async def __getitem__(self, index: int) -> dict[str, object]:
        await asyncio.sleep(0.02)  # in place of a request made with a client such as aiohttp
        return {"samples": np.full(16, index, np.float32), "labels": index % 3}


loader = Loader(Spectra(), batch_size=64)
count = sum(len(batch["samples"]) for batch in loader)
print(f"read {count} samples, each after a wait of 20 ms")
print(loader.statistics())
