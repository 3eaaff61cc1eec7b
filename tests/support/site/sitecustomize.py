"""Lets a test run code in a process of its own run, since the product has no hooks. It is put on PYTHONPATH.

`on_start.py` runs in each new interpreter, `on_fork.py` in each forked process, and `<pid>.py` on a signal.
"""

import os
import signal
import sys


def _run(name):
    control = os.environ.get("TEST_CONTROL", _CONTROL)
    path = os.path.join(control, name)
    if os.path.exists(path):
        with open(path) as file:
            exec(file.read(), {"CONTROL": control, "role": _role, "once": _once, "os": os, "sys": sys})


def _role():
    with open("/proc/self/comm") as file:
        return file.read().strip().removeprefix("slime-")


def _once(name):
    """True in the first process that asks."""
    try:
        os.mkdir(os.path.join(_CONTROL, name))
    except FileExistsError:
        return False
    return True


if _CONTROL := os.environ.get("TEST_CONTROL"):
    signal.signal(signal.SIGRTMIN + 1, lambda *_: _run(f"{os.getpid()}.py"))
    os.register_at_fork(after_in_child=lambda: _run("on_fork.py"))
    _run("on_start.py")
