"""Redis with WATCH/MULTI and appendfsync always, pipelined to two round trips per transaction."""

import json
import os
import subprocess

import redis
import redis.asyncio

from tests.benchmarks.harness import Conflict, run_clients, wait_until


class Session:
    def __init__(self, connection):
        self.connection = connection

    async def send(self, *commands):
        await self.connection.send_packed_command(
            self.connection.pack_commands(commands), check_health=False
        )
        return [await self.connection.read_response() for _ in commands][-1]

    async def peek(self, keys):
        return [json.loads(v) for v in await self.send(("MGET", *keys))]

    async def begin(self, keys):
        return [json.loads(v) for v in await self.send(("WATCH", *keys), ("MGET", *keys))]

    async def commit(self, writes):
        pairs = [part for k, v in writes.items() for part in (k, json.dumps(v))]
        if await self.send(("MULTI",), *([("MSET", *pairs)] if pairs else []), ("EXEC",)) is None:
            raise Conflict

    async def abort(self):
        await self.send(("UNWATCH",))


def run(workload, options, folder):
    path = os.path.join(folder, "redis.sock")

    async def connect():
        connection = redis.asyncio.UnixDomainSocketConnection(
            path=path, socket_timeout=None, protocol=2
        )
        await connection.connect()
        return Session(connection)

    server = subprocess.Popen(
        [
            "redis-server",
            "--port",
            "0",
            "--unixsocket",
            path,
            "--save",
            "",
            "--appendonly",
            "yes",
            "--appendfsync",
            "always",
        ],
        cwd=folder,
        stdout=subprocess.DEVNULL,
    )
    try:
        wait_until(lambda: os.path.exists(path))
        db = redis.Redis(unix_socket_path=path, decode_responses=True, protocol=2)
        db.mset({k: json.dumps(v) for k, v in workload.state.items()})
        meter = run_clients(connect, workload, options)
        keys = db.keys()
        return meter, dict(zip(keys, map(json.loads, db.mget(keys)), strict=False))
    finally:
        server.terminate()
        server.wait()
