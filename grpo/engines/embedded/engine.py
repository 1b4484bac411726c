"""The Engine protocol, on the event loop."""

import asyncio
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
import transformers

from grpo.engines.embedded.adapters import Adapter, read_adapter
from grpo.engines.embedded.core import Core
from grpo.engines.embedded.row import Row
from grpo.engines.embedded.worker import Worker
from grpo.engines.protocol import Bucket, Completion, EngineSpec, Request
from grpo.engines.settings import InferenceSettings
from grpo.errors import EngineError

T = TypeVar("T")

QUIET_TICKS = 4  # a wave is complete after this many turns of the event loop without a new request


class EmbeddedEngine:
    name = "the transformers engine"
    release = transformers.__version__

    def __init__(self, settings: InferenceSettings, spec: EngineSpec) -> None:
        self._settings, self._spec = settings, spec
        self._worker: Worker | None = None
        self._reset()

    def _reset(self) -> None:
        self._wave: list[Row] = []
        self._version: int | None = None
        self._adapter: Adapter | None = None
        self._users: Counter[int] = Counter()  # requests in flight, by their adapter's version

    async def start(self) -> None:
        await self.stop()
        cuda = torch.cuda.is_available()
        device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
        self._worker = worker = Worker(self.name)
        await worker.call(lambda: setattr(worker, "core", Core(self._settings, self._spec, device)))

    async def stop(self) -> None:
        worker, self._worker = self._worker, None
        self._reset()
        if worker:
            await worker.close()

    @property
    def paths(self) -> dict[str, str]:
        """How it decodes, for the records. Empty while it is not running."""
        return self._running().core.paths if hasattr(self._worker, "core") else {}

    async def ping(self) -> None:
        self._running()

    async def generate(self, request: Request) -> Completion:
        worker, users, row = self._running(), self._users, Row(request, self._adapter)
        self._check(request, worker.core.vocab_size)
        if not self._wave:
            asyncio.get_running_loop().call_soon(self._send_when_quiet, worker, self._wave, 0, 0)
        self._wave.append(row)
        held = Counter([row.adapter.version] if row.adapter else [])
        users += held
        try:
            return await worker.wait(row.result)
        finally:
            users -= held

    async def pause(self) -> None:
        await self._call(lambda core: setattr(core, "paused", True))

    async def resume(self) -> None:
        await self._call(lambda core: setattr(core, "paused", False))

    async def flush(self) -> None:
        await self._call(lambda core: core.scheduler.flush())

    async def begin_update(self) -> None:
        self._running()

    async def end_update(self) -> None:
        self._running()

    async def stamp(self, version: int) -> None:
        await self._call(lambda core: setattr(core.scheduler, "version", version))
        self._version = version

    async def version(self) -> int | None:
        self._running()
        return self._adapter.version if self._adapter else self._version

    async def sleep(self) -> None:
        await self._call(Core.sleep)

    async def wake(self) -> None:
        await self._call(Core.wake)

    async def differing(self, bucket: Bucket) -> list[str]:
        return await self._call(lambda core: core.awake_weights().differing(bucket))

    async def load_tensors(self, bucket: Bucket) -> None:
        await self._call(lambda core: core.awake_weights().load(bucket))

    async def load_folder(self, folder: Path) -> None:
        await self._call(lambda core: core.awake_weights().load_folder(folder))

    async def load_adapter(self, folder: Path, version: int) -> None:
        self._adapter = await self._call(lambda core: read_adapter(folder, version, core.weights.layers))

    def adapters(self) -> set[int]:
        return {*self._users, self._adapter.version} if self._adapter else set()

    def _running(self) -> Worker:
        if not hasattr(self._worker, "core"):
            raise EngineError(f"{self.name} is not running.")
        assert self._worker is not None
        return self._worker

    async def _call(self, job: Callable[[Core], T]) -> T:
        worker = self._running()
        return await worker.call(lambda: job(worker.core))

    def _check(self, request: Request, vocab_size: int) -> None:
        if not request.ids or request.max_tokens < 1 or not 0 <= min(request.ids) <= max(request.ids) < vocab_size:
            raise EngineError(f"{self.name} needs a prompt of ids from 0 to {vocab_size - 1}, and max_tokens above 0.")
        if (tokens := len(request.ids) + request.max_tokens) > self._spec.context_tokens:
            raise EngineError(f"{self.name} was asked for {tokens} tokens, and holds {self._spec.context_tokens}.")

    def _send_when_quiet(self, worker: Worker, wave: list[Row], seen: int, ticks: int) -> None:
        if ticks < QUIET_TICKS:
            ticks = ticks + 1 if len(wave) == seen else 0
            asyncio.get_running_loop().call_soon(self._send_when_quiet, worker, wave, len(wave), ticks)
        elif worker is self._worker:
            self._wave = []
            worker.submit(lambda: worker.core.scheduler.add(wave))
