"""PostgreSQL through asyncpg. `postgres`: SERIALIZABLE. `postgres-lock`: SELECT FOR UPDATE.

initdb, postgres and pg_isready must be on PATH. fsync and synchronous_commit stay on.
"""

import asyncio
import json
import os
import shutil
import signal
import subprocess

import asyncpg

from tests.benchmarks.harness import Conflict, run_clients, wait_until

SETTINGS = {
    "listen_addresses": "",
    "max_connections": 140,
    "shared_buffers": "256MB",
    "jit": "off",
    "fsync": "on",
    "synchronous_commit": "on",
    "plan_cache_mode": "force_generic_plan",
    # A sequential scan under SERIALIZABLE read-locks the whole table, so everything conflicts.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "max_pred_locks_per_page": 32,
    "log_min_messages": "fatal",
}
SELECT = "SELECT k, v FROM kv WHERE k = ANY($1::text[])"
UPSERT = (
    "INSERT INTO kv SELECT * FROM unnest($1::text[], $2::text[]) "
    "ON CONFLICT (k) DO UPDATE SET v = excluded.v"
)


class Session:
    def __init__(self, connection, options):
        lock = options.peer == "postgres-lock"
        self.db = connection
        self.open = "BEGIN" if lock else "BEGIN ISOLATION LEVEL SERIALIZABLE"
        self.select = SELECT + " ORDER BY k FOR UPDATE" if lock else SELECT
        # Chaining saves the next BEGIN's round trip; expert must peek outside a transaction.
        self.close = "COMMIT" if options.variant == "expert" else "COMMIT AND CHAIN"

    async def peek(self, keys, query=SELECT):
        rows = dict(await self.db.fetch(query, keys))
        return [json.loads(rows[k]) for k in keys]

    async def begin(self, keys):
        if not self.db.is_in_transaction():
            await self.db.execute(self.open)
        try:
            return await self.peek(keys, self.select)
        except asyncpg.TransactionRollbackError:
            await self.abort()
            raise Conflict from None

    async def commit(self, writes):
        keys = sorted(writes)
        try:
            await self.db.execute(UPSERT, keys, [json.dumps(writes[k]) for k in keys])
            await self.db.execute(self.close)
        except asyncpg.TransactionRollbackError:
            await self.abort()
            raise Conflict from None

    async def abort(self):
        await self.db.execute("ROLLBACK")


def run(workload, options, folder):
    how = {"cwd": folder, "stdout": subprocess.DEVNULL}
    if os.geteuid() == 0:
        shutil.chown(folder, "postgres")
        how.update(user="postgres", group="postgres", extra_groups=[])

    def raw():
        return asyncpg.connect(host=folder, user="bench", database="postgres")

    async def connect():
        session = Session(await raw(), options)
        await session.begin([])  # prepare the statements before the clock starts
        await session.db.execute(UPSERT, [], [])
        await session.abort()
        return session

    async def load():
        db = await raw()
        await db.execute(
            'CREATE TABLE kv (k text COLLATE "C" PRIMARY KEY, v text) WITH (fillfactor = 70)'
        )
        await db.copy_records_to_table(
            "kv", records=[(k, json.dumps(v)) for k, v in workload.state.items()]
        )
        await db.execute("VACUUM ANALYZE kv")
        await db.close()

    async def dump():
        db = await raw()
        rows = await db.fetch("SELECT k, v FROM kv")
        await db.close()
        return {k: json.loads(v) for k, v in rows}

    subprocess.run(
        ["initdb", "-D", "data", "-U", "bench", "-A", "trust", "--no-locale"], check=True, **how
    )
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    server = subprocess.Popen(
        ["postgres", "-D", "data", "-k", folder, *flags], stderr=subprocess.DEVNULL, **how
    )
    try:
        wait_until(lambda: subprocess.run(["pg_isready", "-q", "-h", folder]).returncode == 0)
        asyncio.run(load())
        return run_clients(connect, workload, options), asyncio.run(dump())
    finally:
        server.send_signal(signal.SIGQUIT)
        server.wait()
