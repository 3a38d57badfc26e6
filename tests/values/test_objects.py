"""Every attribute of an object counts, unless it is private bookkeeping."""

import argparse
import collections
import ctypes
import dataclasses
import datetime
import enum
import functools
import io
import logging
import statistics
import threading
import types
from unittest import mock

import attrs
import numpy as np
import pandas as pd
import pydantic
import pytest
import torch

from one_golden import KEY, OneGolden
from pytest_numgold import register_type
from pytest_numgold.calibration.probed import VariationCause
from pytest_numgold.calibration.variation import settle_variation
from pytest_numgold.capture.passive import read_passively
from pytest_numgold.check.capture import stage
from pytest_numgold.errors import CaseError
from pytest_numgold.legacy.walks import flatten_as
from pytest_numgold.values import converters
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.walk import flatten, flatten_ignoring
from support import failures

X = np.array([1.0, 2.0])
SECRET = "made-up-secret"
Pair = collections.namedtuple("Pair", "a b")


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("_extra", "extra", "x")


class Model(pydantic.BaseModel):
    x: float
    _extra = pydantic.PrivateAttr()


class Numbers:
    def __init__(self):
        self._numbers = X

    def __array__(self, dtype=None, copy=None):
        return self._numbers.copy()


def derived(base):
    return type("Derived", (base,), {"__module__": __name__})


def having(value, name, item):
    object.__setattr__(value, name, item)
    return value


def bits(value):
    return {path: identity(leaf) for path, leaf in flatten(value).items()}


def stored_text(value):
    return repr([(path, leaf.array.tolist()) for path, leaf in flatten(value).items()])


HOLDERS = {
    "object": lambda: Plain(x=X),
    "slots": lambda: having(Slotted(), "x", X),
    "dataclass": lambda: dataclasses.make_dataclass("Fit", ["x"])(X),
    "attrs": lambda: attrs.make_class("Fit", ["x"])(X),
    "dict": lambda: derived(dict)(x=X),
    "dict with such a key": lambda: derived(dict)(extra=X, _extra=X),
    "ordered dict": lambda: collections.OrderedDict(x=X),
    "frame": lambda: derived(pd.DataFrame)({"x": X}),
    "list": lambda: derived(list)([1.5]),
    "tuple": lambda: derived(tuple)([1.5]),
    "named tuple": lambda: derived(Pair)(1, X),
    "set": lambda: derived(set)([1.5]),
    "float": lambda: derived(float)(1.5),
    "string": lambda: derived(str)("a"),
    "array": lambda: X.view(derived(np.ndarray)),
    "masked array": lambda: np.ma.array(X).view(derived(np.ma.MaskedArray)),
    "tensor": lambda: torch.tensor(1.5),
    "wrapper of an array": Numbers,
}


@pytest.mark.parametrize("name", ["extra", "_extra"])
@pytest.mark.parametrize("kind", HOLDERS)
def test_an_attribute_counts_and_takes_the_tolerance(kind, name):
    for placed in (lambda x: x, lambda x: [x, x]):
        first, near, far = (placed(having(HOLDERS[kind](), name, 3 * X + x)) for x in (0, 1e-14, 1))
        assert bits(near) != bits(first)
        assert not failures(near, first)
        assert failures(far, first)


def test_a_private_attribute_of_pydantic_counts():
    def model(extra):
        made = Model(x=1.5)
        made._extra = extra
        return made

    assert failures(*(model(X + n) for n in (0, 1)))


def test_a_container_of_its_own_has_public_attributes_beside_its_items():
    for base, items in ((collections.UserDict, {"x": X}), (collections.UserList, [X])):
        assert bits(derived(base)(items)) == bits(items)
        assert failures(*(having(derived(base)(items), "extra", n) for n in (0, 1)))


COUNTED = {
    "a public integer": lambda n: {"steps": n},
    "a public string": lambda n: {"solver": "ab"[n]},
    "several lines": lambda n: {"log": f"loss 0.1234{n}\n"},
    "bytes or text": lambda n: {"name": ("a", b"a")[n]},
    "None": lambda n: {"prior": (None, 0)[n]},
    "a function": lambda n: {"activation": (np.tanh, np.exp)[n]},
    "a closure": lambda n: {"_predict": (lambda w: lambda x: w * x)(X + n)},
    "a bound method": lambda n: {"predict": Plain(w=X + n).__init__},
    "a time zone": lambda n: {"zone": datetime.timezone(datetime.timedelta(hours=1 + n))},
    "an array of C": lambda n: {"_work": (ctypes.c_double * 2)(n, 1)},
    "a class": lambda n: {"dtype": (np.float32, np.float64)[n]},
    "a strategy": lambda n: {"loss": type("L" + "12"[n], (), {})()},
    "a partial": lambda n: {"rule": functools.partial(max, 1.5 + n)},
    "a slice": lambda n: {"window": slice(0, n)},
    "a distribution": lambda n: {"prior": statistics.NormalDist(n)},
    "a buffer": lambda n: {"file": io.BytesIO(bytes([n]))},
    "a seeded generator": lambda n: {"random": np.random.RandomState(n)},
    "another handle": lambda n: {"handle": (threading.Event(), logging.getLogger())[n]},
    "a module's buffer": lambda n: {
        "net": torch.nn.BatchNorm1d(1).apply(lambda x: x.running_mean.fill_(n))
    },
    "a private float": lambda n: {"_scale": 1.5 + n},
    "private counts": lambda n: {"_counts": [3, n]},
    "a private tensor": lambda n: {"_weights": torch.tensor([n])},
    "a private dict": lambda n: {"_fits": {"a": [X + n]}},
    "a private object": lambda n: {"_inner": Plain(inner=Plain(_x=X + n))},
}


@pytest.mark.parametrize("kind", COUNTED)
def test_a_change_of_an_attribute_fails(kind):
    first, again, other = (Plain(x=X, **COUNTED[kind](n)) for n in (0, 0, 1))
    assert bits(first) == bits(again)
    assert failures(other, first)


def test_bookkeeping_and_the_state_of_handles_do_not_count(tmp_path):
    def fit(n):
        with (tmp_path / str(n)).open("w") as file:
            np.random.seed(n)
            return Plain(
                x=X,
                _threads=n,
                _name=str(n),
                _shape=(n, 2),
                _binner=Plain(edges=X, threads=n),
                _random=np.random.default_rng(n),
                random=np.random.mtrand._rand,
                lock=threading.RLock(),
                thread=threading.Thread(name=str(n)),
                log=derived(logging.Logger)(str(n)),
                file=file,
                client=mock.MagicMock(name=str(n)),
                batches=(n for _ in X),
            )

    flat = flatten_ignoring(fit(1))
    assert bits(fit(1)) == bits(fit(2))
    assert flat.leaves["['lock']"].array == "a RLock"
    assert "['_binner']['edges']" in flat.leaves and not flat.remarks


@pytest.mark.parametrize(
    "make",
    [
        lambda: Plain(x=X, key=SECRET),
        lambda: Plain(x=X, key=SECRET.encode()),
        lambda: Plain(x=X, client=Plain(headers={"key": SECRET}, keys=[SECRET, None])),
        lambda: Plain(x=X, pem=f"-----\n{SECRET}\n1.5\n"),
        lambda: Plain(_settings={"timeout": 1.5, "key": SECRET}),
        lambda: dataclasses.make_dataclass("Settings", ["key"])(SECRET),
        lambda: pydantic.create_model("Settings", key=str)(key=SECRET),
        lambda: argparse.Namespace(key=SECRET),
        lambda: types.SimpleNamespace(keys={SECRET}),
        lambda: having(derived(dict)(x=X), "key", SECRET),
    ],
)
def test_text_in_an_object_is_a_digest(make):
    assert SECRET not in stored_text(make()) and "SHA-256" in stored_text(make())


def test_a_file_of_keys_is_a_digest_and_one_of_results_takes_the_tolerance(tmp_path):
    def stored(content):
        (tmp_path / "file").write_text(content)
        return Plain(x=X, file=tmp_path / "file")

    assert SECRET not in stored_text(stored(f"key = {SECRET}\n"))
    assert bits(stored("key = a\n")) != bits(stored("key = b\n"))
    assert any(leaf.array.tolist() == [1.5] for leaf in flatten(stored("loss 1.5\n")).values())


def test_chosen_text_and_names_stay_readable(monkeypatch):
    monkeypatch.setattr(converters, "_registered", {})
    registered = derived(Plain)
    register_type(registered, vars)
    status = enum.Enum("Status", "done").done
    text = stored_text({"a": "given", "b": Plain(x=X, status=status, c=registered(d="chosen"))})
    converters.find.cache_clear()
    assert all(word in text for word in ("given", "Status.done", "chosen"))


def test_a_property_stands_for_its_private_attribute():
    class Spline(Plain):
        knots = property(lambda self: self._knots.copy())
        rounded = property(lambda self: self._rounded.round())
        inverse = property(lambda self: Spline(_knots=-self._knots))

    assert list(flatten(Spline(_knots=X, _rounded=X + 0.1))) == [
        "['_rounded']",
        "['knots']",
        "['rounded']",
    ]


def test_a_graph_is_walked_once_and_its_edges_count():
    def graph(shift):
        nodes = [Plain(x=float(n)) for n in range(12)]
        for node in nodes:
            node.others = nodes.copy()
        nodes[-1].next = nodes[shift]
        return Plain(nodes=nodes)

    assert len(flatten(graph(0))) < 200
    assert failures(graph(0), graph(1))


@pytest.mark.parametrize("name", ["solver", "_solver"])
def test_a_compiled_object_that_cannot_be_read_is_refused_with_its_path(name):
    value = having(Plain(x=X), name, torch._C.Future([]))
    with pytest.raises(TypeError, match=rf"value\['{name}'\] has the unsupported type"):
        flatten(value)
    assert list(flatten_ignoring(value, [name]).leaves) == ["['x']"]


def test_an_object_without_numbers_is_refused():
    with pytest.raises(TypeError, match="register_type"):
        flatten(Plain(name="a", _count=3))


@pytest.mark.parametrize("base", [list, tuple, Pair, dict, set, np.ndarray, float, int, object])
def test_a_review_runs_no_code_of_a_subclass(base):
    calls = []
    methods = "__getitem__ __iter__ __len__ __contains__ __getattr__ items values keys __ge__"
    methods += " __float__ __index__"
    members = {x: lambda *_, name=x: calls.append(name) for x in methods.split()}
    cls = type("Loud", (base,), members | {"x": property(lambda _: calls.append("x"))})
    arguments = {Pair: (1.5, 2.5), dict: ({"a": 1.5},), float: (1.5,), int: (1,), object: ()}
    value = X.view(cls) if base is np.ndarray else cls(*arguments.get(base, ([1.5],)))
    value.extra, value._x = 2.5, X
    reading = read_passively([value])
    assert not calls and not reading.unreadable
    assert "[0].extra" in reading.leaves and len(reading.leaves) > (base is not object)


@pytest.mark.parametrize("kind", HOLDERS)
def test_format_3_claims_to_be_whole_only_where_it_is(kind):
    plain = collections.OrderedDict(a=[X, "text", np.float32(1)], b=torch.ones(2))
    assert flatten_as(3, plain).is_whole
    holder = having(HOLDERS[kind](), "_extra", 3 * X)
    for value in (holder, [holder, holder], "two\nlines"):
        assert not flatten_as(3, {"plain": plain, "other": value}).is_whole


def test_a_part_that_does_not_repeat_is_refused_with_the_ignore_that_works(tmp_path):
    def refuse(**options):
        golden = OneGolden(tmp_path)
        fits = (Plain(x=X, _times=[n + 0.5] * 2, log=Plain(at=str(n), loss=1.5)) for n in (0, 1))
        runs = [stage(golden.capture(x, "a", **options), golden.staging, KEY) for x in fits]
        settle_variation(runs, [], VariationCause(), golden.opened)

    with pytest.raises(CaseError, match=r"add ignore=\['_times', 'log.at'\]"):
        refuse()
    refuse(ignore=["_times", "log.at"])
