"""These errands write one call as a test, which passes on the old version and fails on the new."""

import inspect
import keyword
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pytest_numgold.capture.samples import resolve
from pytest_numgold.inputs.calls import RESULT, Attempt, Outcome, defaulted, differentiable
from pytest_numgold.inputs.source import Source
from pytest_numgold.moved import Ground, Judgement
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.libraries import arrays_in, is_tensor

_LONGEST_INLINE = 30  # characters of an argument that gets no variable
_IMPORTS = {"np.": "import numpy as np", "pytest.": "import pytest", "torch.": "import torch"}


class Snippet(NamedTuple):
    """This is a call in one line, and a whole test of it."""

    call: str
    test: str


@dataclass(frozen=True)
class WriteChecks:
    """This errand gives the last lines of the test. It runs on the old version, to try them."""

    attempt: Attempt
    found: Judgement

    def __call__(self) -> list[str]:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            values = self.attempt.values(self.attempt.prepared(), Outcome())
        holder, path = split_path(self.found.path)
        name = _variable(holder)
        if self.attempt.function.path.endswith(".__init__") and holder == "self":
            name = RESULT
        lines = list(_backward_lines(values.get(RESULT))) if ".grad" in path else []
        # A path needn't be Python, as that of a named tuple's field isn't.
        plain = re.sub(r"<.*", "", path)
        steps = re.findall(r"\[[^\]]*\]|\.\w+", plain)
        dotted = re.sub(r"\['(\w+)'\]", r".\1", plain)
        for suffix in (plain, dotted, "".join(steps[-1:]), "".join(steps[:-1]), ""):
            with suppress(Exception):
                part = eval(f"value{suffix}", {"value": values[holder]})
                if check := self._check(name + suffix, part):
                    return [*lines, check]
        golden = f"assert_golden({name})  # Record this on the old version."
        return [*lines, "from pytest_numgold import assert_golden", golden]

    def _check(self, text: str, part: Any) -> str | None:
        found, example = self.found, self.found.example
        assert example is not None
        if found.ground is Ground.DTYPE:
            return f"assert str({text}.dtype).endswith({found.dtypes[0]!r})" if part.dtype else None
        if isinstance(part, str):
            return f"assert {text} == {part!r}"
        if is_tensor(part):
            text, part = f"{text}.detach().cpu().double().numpy()", part.detach().cpu().double()
        array: Array = np.asarray(part)
        if example.old == "missing":
            return f"assert len({text}) == {len(part)}"
        if example.index is None and array.ndim:
            has_shape = str(example.old).endswith(str(list(array.shape)))
            return f"assert np.shape({text}) == {array.shape}" if has_shape else None
        index = tuple(example.index or ())
        old = array[index].item()
        if not np.isclose(old, _number(example.old), rtol=1e-2, atol=0):
            return None
        if index and not isinstance(part, np.ndarray) and not is_tensor(part):
            text = f"np.asarray({text})"
        element = f"{text}[{', '.join(map(str, index))}]" if index else text
        gap = abs(old - _number(example.new))
        limit = f", abs={gap / 10:.0e}" if math.isfinite(gap) else ""
        return f"assert {element} == pytest.approx({old!r}{limit})"


@dataclass(frozen=True)
class WriteTest:
    """This errand writes the call with the new version's objects, which the test will use."""

    attempt: Attempt
    checks: list[str]
    holder: str  # the argument that the checks look at, or the result

    def __call__(self) -> Snippet:
        source = Source()
        call = self.attempt.prepared()
        texts = {
            name: source.of(value, _variable(name))
            for name, value in call.arguments.items()
            if name not in defaulted(call) and not (name == "self" and self._name == "__init__")
        }
        short = dict(texts)
        for name, text in texts.items():
            if text != _variable(name) and (name == self.holder or len(text) > _LONGEST_INLINE):
                short[name] = _variable(name)
                source.lines.append(f"{short[name]} = {text}")
        keywords = list(call.arguments)[call.positional :]
        lines = [*source.lines, f"{RESULT} = {self._expression(short, keywords)}", *self.checks]
        used = {y for x, y in _IMPORTS.items() if any(x in line for line in self.checks)}
        source.name_of(self.attempt.function.module, self.attempt.function.path)
        imports = sorted(used | source.imports, key=lambda x: (x.startswith("from"), x))
        body = "".join(f"    {line}".rstrip() + "\n" for line in [*imports, "", *lines])
        name = re.sub(r"[._]+", "_", self.attempt.function.path).strip("_").lower()
        test = f"def test_{name}_as_before():\n{body}"
        return Snippet(self._expression(texts, keywords), test)

    @property
    def _name(self) -> str:
        return self.attempt.function.path.rpartition(".")[2]

    def _expression(self, texts: dict[str, str], keywords: list[str]) -> str:
        module, path, *_ = self.attempt.function
        given = [f"{x}={text}" if x in keywords else text for x, text in texts.items()]
        owner = path.rpartition(".")[0]
        member = inspect.getattr_static(resolve(module, owner), self._name) if owner else None
        if self._name == "__init__":
            return f"{owner}({', '.join(given)})"
        if isinstance(member, classmethod):
            return f"{given[0]}.{self._name}({', '.join(given[1:])})"
        if member is not None and not callable(member):  # a property
            return f"{given[0]}.{self._name}"
        text = f"{path}({', '.join(given)})"
        return f"list({text})" if inspect.isgeneratorfunction(resolve(module, path)) else text


def split_path(path: str) -> tuple[str, str]:
    """Return the argument, or the result, that an array of an `Outcome` lies in, and where."""
    holder, _, rest = path.removeprefix("['").partition("']")
    return holder or RESULT, rest


def _variable(name: str) -> str:
    name = "instance" if name == "self" else re.sub(r"\W+", "_", name).strip("_")
    return f"{name}_" if keyword.iskeyword(name) or name in ("np", "pd", "xr", "torch") else name


def _number(shown: float | str) -> complex:
    try:
        return complex({"True": 1, "False": 0}.get(str(shown), shown))
    except ValueError:
        return complex(math.nan)


def _backward_lines(result: Any) -> Iterator[str]:
    """Yield the backward pass of an `Attempt`."""
    tensors = differentiable(result)
    texts = [RESULT + x for x, y in arrays_in(result) if any(y is z for z in tensors)]
    if texts:
        terms = (f"({x}.flatten() * (torch.arange({x}.numel()) % 7 + 1)).sum()" for x in texts)
        yield f"({' + '.join(terms)}).backward()"
