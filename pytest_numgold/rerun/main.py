"""A child process starts here. It runs as a script, because `sys.path` must be set first."""

import gc
import os
import pickle
import signal
import socket
import sys
from importlib import import_module
from typing import BinaryIO

GREETING = b"numgold child\n"
AS_FORK_SERVER = "--fork-server"


def main() -> None:
    # A shell's background job inherits a SIGINT that is ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    incoming, outgoing = _take_streams()
    sys.path[:] = pickle.load(incoming)
    gc.disable()  # imports make many objects and little garbage
    server = import_module("pytest_numgold.plugin.server")
    if AS_FORK_SERVER in sys.argv:
        from pytest_numgold.rerun.fork import become_fork

        sys.argv.remove(AS_FORK_SERVER)
        with incoming, outgoing:
            become_fork(incoming, socket.socket(fileno=os.dup(outgoing.fileno())))
        incoming, outgoing = _take_streams()
    gc.freeze()
    gc.enable()
    server.serve(incoming, outgoing)


def _take_streams() -> tuple[BinaryIO, BinaryIO]:
    """Take the standard streams as the link to the parent, and give the tests others."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    outgoing.write(GREETING)
    outgoing.flush()
    return incoming, outgoing


if __name__ == "__main__":
    main()
