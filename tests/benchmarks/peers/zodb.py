"""ZODB on FileStorage (one fsync per commit), with a thread and a connection per client.

`zodb`: optimistic, with retry. `zodb-lock`: in-process locks on the keys read, so few retries.
"""

import asyncio
import gc
import os
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import transaction
import ZODB
from BTrees.OOBTree import OOBTree
from persistent import Persistent
from ZODB.POSException import ConflictError

from tests.benchmarks.harness import Conflict, Meter, drain, transact

SHARDS = 1024  # new keys are spread out, since concurrent bucket splits in one tree conflict


class Cell(Persistent):
    def __init__(self, value):
        self.value = value


class Session:
    def __init__(self, db, warm, locks):
        self.locks, self.held = locks, []
        self.manager = transaction.TransactionManager()
        self.connection = db.open(self.manager)
        self.cells, self.added = self.connection.root.cells, self.connection.root.added
        if warm:
            for cell in self.cells.values():
                cell._p_activate()

    async def peek(self, keys):
        self.manager.begin()
        return [self.cells[k].value for k in keys]

    async def begin(self, keys):
        self.held = [self.locks[k] for k in sorted(keys)] if self.locks else []
        for lock in self.held:
            lock.acquire()
        values = await self.peek(keys)
        for key in keys:  # without this ZODB gives snapshot isolation only
            self.connection.readCurrent(self.cells[key])
        return values

    async def commit(self, writes):
        try:
            for key, value in writes.items():
                if (cell := self.cells.get(key)) is not None:
                    cell.value = value
                else:
                    self.added[zlib.crc32(key.encode()) % SHARDS][key] = value
            self.manager.commit()
        except ConflictError:
            await self.abort()
            raise Conflict from None
        self.release()

    async def abort(self):
        self.manager.abort()
        self.release()

    def release(self):
        for lock in self.held:
            lock.release()


async def block(seconds):
    time.sleep(seconds)


def run(workload, options, folder):
    db = ZODB.DB(os.path.join(folder, "data.fs"), pool_size=options.clients + 2, cache_size=200_000)
    with db.transaction() as connection:
        connection.root.cells = OOBTree({k: Cell(v) for k, v in workload.state.items()})
        connection.root.added = tuple(OOBTree() for _ in range(SHARDS))
    warm = options.clients * len(workload.state) <= 400_000
    locks = {k: threading.Lock() for k in workload.state} if options.peer == "zodb-lock" else None
    sessions = [Session(db, warm, locks) for _ in range(options.clients)]
    gc.freeze()
    queue = iter(list(enumerate(workload.tasks)))

    def client(session):
        meter = Meter()
        asyncio.run(
            drain(queue, meter, lambda task: transact(session, task, meter, options, block))
        )
        return meter

    with ThreadPoolExecutor(options.clients) as pool:
        meter = Meter.combine(list(pool.map(client, sessions)))
    with db.transaction() as connection:
        final = {k: cell.value for k, cell in connection.root.cells.items()}
        for shard in connection.root.added:
            final.update(shard)
    db.close()
    return meter, final
