"""Finds where in the user's code, and in which module, the running operator was called."""

import sys
import traceback
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from pytest_numgold.compare.findings import Line, Site
from pytest_numgold.runtime.imports import Author, author_of
from pytest_numgold.runtime.operators import enters_compiled_code

# The sites of this many forward operators are kept for their backward pass, in a ring that keeps
# memory flat.
_REMEMBERED = 1 << 18


class Sites:
    """Reads the site of each torch operator off the stack."""

    def __init__(self) -> None:
        self.saw_compiled_code = False
        self._forward: list[Site | None] = [None] * _REMEMBERED
        self._interned: dict[Site, Site] = {}
        self._names: WeakKeyDictionary[Any, dict[int, str]] = WeakKeyDictionary()
        self._last_node = -1

    def here(self) -> Site:
        """Return the site of the running operator.

        Call this for every operator, views too, since each may have a backward one.
        """
        torch = sys.modules["torch"]
        node = torch._C._current_autograd_node()
        site = self._on_stack(inside_backward=node is not None)
        if node is not None:
            known = 0 <= self._last_node - node._sequence_nr() < _REMEMBERED
            if site.line is None and known:
                site = self._forward[node._sequence_nr() % _REMEMBERED] or site
            elif site.line is None:
                site = self._on_stack(inside_backward=False)
            return Site(site.line, site.caller, site.module, backward=True)
        # Autograd has made the operator's node by now, if it is to have one.
        newest = torch.autograd._get_sequence_nr() - 1
        if newest != self._last_node:
            self._last_node = newest
            self._forward[newest % _REMEMBERED] = self._interned.setdefault(site, site)
        return site

    def _on_stack(self, *, inside_backward: bool) -> Site:
        """Find the innermost line outside torch, the project's own line, and the module."""
        line = caller = None
        modules: list[FrameType] = []
        for frame, number in traceback.walk_stack(sys._getframe(1)):
            code = frame.f_code
            if code.co_name == "_call_impl":
                modules.append(frame)
            elif code.co_name == "_engine_run_backward" and inside_backward:
                break
            elif caller is None:
                author = author_of(code.co_filename)
                if line is None and author is not Author.FRAMEWORK:
                    line = Line(code.co_filename, number)
                if author is Author.PROJECT:
                    caller = Line(code.co_filename, number)
            self.saw_compiled_code |= enters_compiled_code(code)
        return Site(line, None if caller == line else caller, self._module_path(modules))

    def _module_path(self, frames: list[FrameType]) -> str | None:
        """Name the innermost module that is running, as the outermost one knows it."""
        if not frames:
            return None
        inner, outer = (frame.f_locals.get("self") for frame in (frames[0], frames[-1]))
        if not hasattr(outer, "named_modules"):
            return None
        if outer not in self._names:
            self._names[outer] = {id(module): name for name, module in outer.named_modules()}  # type: ignore[union-attr]
        return self._names[outer].get(id(inner)) or type(inner).__name__
