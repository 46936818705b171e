"""Runs scripts as a driver, with a worker in a second process."""

import subprocess
import sys
import textwrap

WORKER = """
import pickle, sys
from anabranch.model.shipping import classes, code, travel
while True:
    try:
        shipment, packed, args = pickle.load(sys.stdin.buffer)
    except EOFError:
        break
    if shipment:
        classes.install(shipment)
    try:
        result = code.unpack(packed)(*travel.loads(args))
    except Exception as error:
        result = error
    pickle.dump(travel.dumps(result, "the result"), sys.stdout.buffer)
    sys.stdout.flush()
"""

DRIVER = f"""
import pickle, subprocess, sys
from anabranch.model.shipping import classes, code, travel
from anabranch.model.values import codec
from anabranch.model.errors import TravelError

_pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
_worker, _shipped = None, 0

def on_worker(fn, *args):
    global _worker, _shipped
    _worker = _worker or subprocess.Popen([sys.executable, "-c", {WORKER!r}], **_pipes)
    packed, args = code.pack(fn), travel.dumps(args, "the arguments")
    version = classes.version()
    pickle.dump((version > _shipped and classes.shipment(), packed, args), _worker.stdin)
    _worker.stdin.flush()
    _shipped = version
    return travel.loads(pickle.load(_worker.stdout))
"""


def run_script(directory, source, *args, name="script.py", env=None):
    """What the script printed. It can call `on_worker(fn, *args)`."""
    (directory / name).write_text(DRIVER + textwrap.dedent(source))
    command = [sys.executable, "-B", name, *args]
    done = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def define(source, **scope):
    """The globals of a module that cannot be imported."""
    scope.setdefault("__name__", "notebook")
    exec(compile(textwrap.dedent(source), "cell.py", "exec"), scope)
    return scope
