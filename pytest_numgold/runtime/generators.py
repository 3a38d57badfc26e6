"""Carries the global generators of Python, NumPy and torch from one process to another.

A review leaves them alone while its tests run, and gives their states to the reruns. So both
versions draw the same numbers, and a suite that relies on its own seeds still passes.
"""

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from pytest_numgold.runtime.imports import on_import
from pytest_numgold.runtime.variables import cuda_started

_SEED = 0
_LIBRARIES = ("random", "numpy.random", "torch")


class Generators:
    """Seeds or restores the global generators, also of libraries that load later."""

    def __init__(self) -> None:
        self._states: dict[str, Any] = {}  # also for a library that has yet to load

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Seed each generator as its library loads, for what modules draw at their import."""
        with ExitStack() as stack:
            for name in _LIBRARIES:
                self._set(name)
                if name not in sys.modules:
                    stack.enter_context(on_import([name], partial(self._set, name)))
            yield

    def unseed(self) -> None:
        """Reseed an untouched `random`, since processes side by side may name files by it."""
        if random.getstate() == random.Random(_SEED).getstate():
            random.seed()

    def restore(self, saved: bytes) -> None:
        """Set the states that `generator_states` returned in another process."""
        self._states = pickle.loads(saved)
        for name in _LIBRARIES:
            self._set(name)

    def _set(self, name: str) -> None:
        library = sys.modules.get(name)
        state = self._states.get(name)
        if library is None:
            return
        if state is None:
            seed = library.manual_seed if name == "torch" else library.seed
            seed(_SEED)
        elif name == "torch":
            own, *on_gpus = (library.tensor(x, dtype=library.uint8, device="cpu") for x in state)
            library.set_rng_state(own)
            library.cuda.set_rng_state_all(on_gpus)
        elif name == "random":
            library.setstate(state)
        else:
            library.set_state(state)


def generator_states() -> bytes:
    """Return the states of the loaded generators, in a form for another process."""
    states: dict[str, Any] = {"random": random.getstate()}
    if numpy := sys.modules.get("numpy.random"):
        states["numpy.random"] = numpy.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        on_gpus = torch.cuda.get_rng_state_all() if cuda_started() else []
        states["torch"] = [x.tolist() for x in (torch.get_rng_state(), *on_gpus)]
    return pickle.dumps(states)
