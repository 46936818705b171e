"""The example, run as a user runs it, against a fake endpoint."""

import json
import os
import re
import runpy
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import anabranch as ab

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_agents.py"
TICKETS, TOKENS = 8, 10


class Chat(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/chat/completions"
        assert self.headers["Authorization"] == "Bearer test-key"
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        self.server.requests.append(messages)
        if len(self.server.requests) >= TICKETS:
            self.server.all_began.set()
        assert self.server.all_began.wait(60)
        offered = messages[-1]["content"].partition("one word: ")[2]
        wanted = ["lookup", "refund" if "want a refund" in str(messages) else "replace", "refund"]
        text = next((f"I call {tool}." for tool in wanted if tool in offered), "Sorry about that.")
        reply = {"choices": [{"message": {"content": text}}], "usage": {"total_tokens": TOKENS}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 4 * TICKETS


@pytest.mark.parametrize(
    "flags", [["--address=local"], ["--address=inline", "--no-steps"]], ids=str
)
def test_the_books_balance_and_every_token_is_counted(flags):
    with Server(("127.0.0.1", 0), Chat) as server:
        server.requests, server.all_began = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            run = subprocess.run(
                [sys.executable, EXAMPLE, "--model=fake", f"--endpoint={url}", *flags],
                env={**os.environ, "OPENAI_API_KEY": "test-key", "no_proxy": "127.0.0.1"},
                capture_output=True,
                text=True,
                timeout=100,
            )
        finally:
            server.shutdown()
    assert run.returncode == 0, run.stderr
    assert "The books balance." in run.stdout
    assert set(re.findall(r"order \d+ (\w+):", run.stdout)) == {"replaced", "refunded"}
    figures = {name: int(n) for name, n in re.findall(r"(\w+): (\d+)", run.stdout)}
    assert figures["replays"] >= TICKETS - 1
    assert figures["spent"] == TOKENS * len(server.requests)
    assert (figures["saved"] == 0) == ("--no-steps" in flags)


def test_its_check_finds_books_that_do_not_balance(tmp_path):
    state = {
        "cases": 1,
        "stock/kettle": 2,
        "stock/lamp": 2,
        "order/0": {"product": "kettle", "status": "replaced"},
        "order/1": {"product": "lamp", "status": "refunded"},
    }
    with ab.open(address="inline", initial=state) as rt:
        assert runpy.run_path(EXAMPLE)["faults"](rt.snapshot(), 1, tmp_path) == [
            "1 of kettle sent, but 2 left",
            "refunds owed: ['1 25'], paid: []",
            "1 tickets, but 0 cases",
        ]
