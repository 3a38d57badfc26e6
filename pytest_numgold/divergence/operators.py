"""Reruns each torch operator on the same inputs, so that every guilty one shows in one pass."""

import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from pytest_numgold.compare.findings import Fault, Finding, Site
from pytest_numgold.divergence import precision
from pytest_numgold.divergence.precision import describe, same_bits, ulps_between
from pytest_numgold.runtime.determinism import generators_kept
from pytest_numgold.runtime.operators import (
    CASTS,
    MOVING,
    Call,
    gives_numbers,
    is_plain,
    is_repeatable,
)

# An operator that one rerun hasn't cleared gets this many more, since a race may repeat its bits.
_RERUNS = 8
# An operator that torch replaces in deterministic mode gets more, since a race can be rare.
_MOST_RERUNS = 500
_MOST_SECONDS = 2.0
# Those reruns are slow, so only the first calls from each line get them.
_CALLS_EXAMINED = 2
_DETERMINISTIC = "deterministic() or its marker"

# This is an operator and the line that calls it, in whichever module.
CallSite = tuple[str, Site]


class Replay:
    """Reruns the operators of one run, at its own width and at the others, and keeps the faults.

    With `thorough`, it also compares with the CPU, and 16 bits with a wider type.
    """

    def __init__(self, widths: Sequence[int], *, thorough: bool) -> None:
        self.widths = widths
        self.thorough = thorough
        self.calls: Counter[CallSite] = Counter()
        self._findings: dict[tuple[Fault, CallSite], Finding] = {}
        self._modules: dict[tuple[Fault, CallSite], set[str | None]] = {}
        self._examined: Counter[CallSite] = Counter()

    def run(self, call: Call, site: Site) -> Any:
        """Run one operator for its caller, and examine it on the side."""
        if not gives_numbers(call.operator) or call.name in MOVING or not is_repeatable(call):
            return call.run()
        if not (call.inputs and all(map(is_plain, call.inputs))):
            return call.run()
        again = _Rerun(call)
        returned = call.run()
        results = _comparable(call.results(returned))
        if results and all(map(is_plain, results)):
            place = str(call.operator.overloadpacket), Site(site.line, None, None, site.backward)
            self.calls[place] += 1
            with ExitStack() as stack, suppress(RuntimeError):
                if call.operator.namespace != "aten":  # which may draw numbers without saying so
                    stack.enter_context(generators_kept())
                for found in self._examine(again, results, place):
                    self._add(describe(found, call, site), place)
        return returned

    def findings(self) -> list[Finding]:
        """Return the findings in the order of their first run. Of lost digits, keep the worst."""
        found = []
        for (fault, place), finding in self._findings.items():
            finding.calls = self.calls[place]
            finding.other_modules = len(self._modules[fault, place]) - 1
            if fault is not Fault.WIDTH or (Fault.RUN, place) not in self._findings:
                found.append(finding)
        losses = [x for x in found if x.fault is Fault.DIGITS]
        worst = max(losses, key=lambda each: each.digits or 0, default=None)
        return [x for x in found if x.fault is not Fault.DIGITS or x is worst]

    def _add(self, found: Finding, place: CallSite) -> None:
        """Keep a finding, or count it with an earlier one of the same fault and place."""
        key = found.fault, place
        self._modules.setdefault(key, set()).add(found.site.module)
        known = self._findings.setdefault(key, found)
        if known is not found:
            known.count += 1
            known.ulps = known.ulps and max(known.ulps, found.ulps or 0)
            known.digits = known.digits and max(known.digits, found.digits or 0)

    def _examine(self, again: "_Rerun", results: list[Any], place: CallSite) -> Iterator[Finding]:
        if again.call.name not in CASTS:
            yield from self._unsteady(again, results, place)
        if self.thorough:
            yield from precision.against_the_cpu(again.fresh(), results)
            yield from precision.against_a_wider_type(again.fresh(), results)

    def _unsteady(self, again: "_Rerun", results: list[Any], place: CallSite) -> Iterator[Finding]:
        """Look for a race, or a dependence on the width. One rerun clears most operators."""
        own = sys.modules["torch"].get_num_threads()
        others = [x for x in self.widths if x != own and results[0].device.type == "cpu"]
        by_width = {width: again.at(width) for width in others or [own]}
        moved = {width: x for width, x in by_width.items() if not same_bits(x, results)}
        if not moved and (others or again.is_its_own_deterministic_form(own, results)):
            return
        known = self._findings.get((Fault.RUN, place))
        self._examined[place] += 1
        if not known and self._examined[place] <= _CALLS_EXAMINED:
            firsts = {own: results} | {x: moved[x] for x in others if x in moved}
            for width, first in firsts.items():
                if race := _race(again, width, first, moved.get(own) if width == own else None):
                    yield race
                    return
        if moved:
            width, other = next(iter(moved.items()))
            found = Finding(fault=Fault.WIDTH, site=Site(), ulps=ulps_between(other, results))
            if known or width == own:
                found.fault = Fault.RUN
                found.condition = f"at width {width}"
            else:
                found.condition = f"at widths {own} and {width}"
                if (Fault.WIDTH, place) not in self._findings:
                    found.cure = again.cure([own, width])
            yield found


def _race(
    again: "_Rerun", width: int, first: list[Any], second: list[Any] | None
) -> Finding | None:
    """Rerun an operator at one width until its bits differ from the `first`, or give up."""
    is_suspect = not again.is_its_own_deterministic_form(width, first)
    deadline = time.monotonic() + _MOST_SECONDS
    reruns = 0
    while second is None or same_bits(first, second):
        reruns += 1
        if reruns > _RERUNS and (
            not is_suspect or reruns > _MOST_RERUNS or time.monotonic() > deadline
        ):
            return None
        second = again.at(width)
    on_cpu = first[0].device.type == "cpu"
    return Finding(
        fault=Fault.RUN,
        site=Site(),
        condition=f"at width {width}" if on_cpu else f"on {first[0].device.type}",
        ulps=ulps_between(first, second),
        cure=again.cure([width] * max(_RERUNS, 3 * reruns)),
    )


class _Rerun:
    """Runs one call again. Make it before the operator runs, which may overwrite arguments."""

    def __init__(self, call: Call) -> None:
        self.call = _with_copies(call)

    def fresh(self) -> Call:
        return _with_copies(self.call)

    def at(self, width: int, *, deterministic: bool = False) -> list[Any]:
        call = self.fresh()
        with _torch_set(width, deterministic=deterministic):
            return _comparable(call.results(call.run()))

    def is_its_own_deterministic_form(self, width: int, results: list[Any]) -> bool:
        """Tell whether deterministic mode gives the same bits as these results."""
        with suppress(RuntimeError):  # it has none
            return same_bits(self.at(width, deterministic=True), results)
        return False

    def cure(self, widths: Sequence[int]) -> str | None:
        """Return the advice of deterministic mode, if that gives the same bits at all `widths`."""
        with suppress(RuntimeError):
            first = self.at(widths[0], deterministic=True)
            if all(same_bits(self.at(x, deterministic=True), first) for x in widths[1:]):
                return _DETERMINISTIC
        return None


def _with_copies(call: Call) -> Call:
    """Copy the tensors that a call writes to. They keep their strides, which choose a kernel."""
    copies = {id(x): x.new_empty_strided(x.shape, x.stride()).copy_(x) for x in call.written}
    return call.mapped(lambda item: copies.get(id(item), item)) if copies else call


def _comparable(results: list[Any]) -> list[Any]:
    """Leave out the later results that are workspaces and seeds, which may be unset."""
    return results[:1] + [
        x for x in results[1:] if x.is_floating_point() or (x.dim() and x.element_size() > 1)
    ]


@contextmanager
def _torch_set(width: int, *, deterministic: bool) -> Iterator[None]:
    """Run a block at a width, and perhaps in deterministic mode."""
    torch = sys.modules["torch"]
    with ExitStack() as stack:
        if width != torch.get_num_threads():
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(width)
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            # The public switch would import the compiler, and change its settings.
            stack.callback(torch._C._set_deterministic_algorithms, False)
            torch._C._set_deterministic_algorithms(True)
        yield
