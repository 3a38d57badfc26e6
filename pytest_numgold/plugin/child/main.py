"""A child process starts here. It runs as a script, because `sys.path` must be set first."""

import os
import pickle
import socket
import sys
from typing import BinaryIO

GREETING = b"numgold child\n"
AS_TEMPLATE = "--template"


def main() -> None:
    incoming, outgoing = _take_streams()
    sys.path[:] = pickle.load(incoming)

    from pytest_numgold.plugin.child.serving import serve

    if AS_TEMPLATE in sys.argv:
        from pytest_numgold.plugin.child.forking import become_fork

        sys.argv.remove(AS_TEMPLATE)
        with incoming, outgoing:
            become_fork(incoming, socket.socket(fileno=os.dup(outgoing.fileno())))
        incoming, outgoing = _take_streams()
    serve(incoming, outgoing)


def _take_streams() -> tuple[BinaryIO, BinaryIO]:
    """The standard streams are the link to the parent, and pytest and the tests get others."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    outgoing.write(GREETING)
    outgoing.flush()
    return incoming, outgoing


if __name__ == "__main__":
    main()
