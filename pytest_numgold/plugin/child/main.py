"""A child process starts here. It runs as a script, because `sys.path` must be set first."""

import os
import pickle
import sys

GREETING = b"numgold child\n"


def main() -> None:
    # The standard streams are the link to the parent, and pytest and the tests get others.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    outgoing.write(GREETING)
    outgoing.flush()
    sys.path[:] = pickle.load(incoming)

    from pytest_numgold.plugin.child.serving import serve

    serve(incoming, outgoing)


if __name__ == "__main__":
    main()
