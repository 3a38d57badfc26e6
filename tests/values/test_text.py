"""Text: words are exact, and numbers take the tolerance."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from one_golden import OneGolden
from pytest_numgold import up_to
from pytest_numgold.report.failure import failure_text
from pytest_numgold.values import text
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.text import LINES, WORDS, Text


def parsed(line):
    leaves = Text(line).leaves()
    numbers = [x.array.item() for path, x in leaves.items() if path not in (WORDS, LINES)]
    return leaves[WORDS].array.item(), numbers


@pytest.mark.parametrize(
    ("line", "words", "numbers"),
    [
        ("  E = -7.5D+01 au", "E = {} au", [-75.0]),
        ("1.0D-03-2.0D-03 .5 5.", "{} {} {} {}", [1e-3, -2e-3, 0.5, 5.0]),
        ("0.1E+010.2E+01", "{} {}", [1.0, 2.0]),
        ("1.25-100 3.5", "{} {}", [1.25e-100, 3.5]),
        ("-10.125-200.250", "{} {}", [-10.125, -200.25]),
        ("1234.5671234.568", "{} {}", [1234.567, 1234.568]),
        ("1;2.5|3\t\t4,-inf", "{} ; {} | {} \t\t {} , {}", [1, 2.5, 3, 4, -np.inf]),
        ("H2O v3.11.17 at 10.0.0.1, info {x}", "H2O v3.11.17 at 10.0.0.1, info {{x}}", []),
        ("id 12345678901234567890 took 12ms.", "id 12345678901234567890 took {} ms.", [12]),
        ("at 3e999ab, 1e-05s", "at {} e999ab, {} s", [3, 1e-5]),
        ("energy....12.5 steps....5", "energy.... {} steps.... {}", [12.5, 5]),
        ("T=1e5, done in 3.", "T= {} , done in {}", [1e5, 3.0]),
    ],
)
def test_a_line_is_split(line, words, numbers):
    assert parsed(line) == (words, numbers)


@given(
    st.sampled_from(["%.18e", "%12.4f", "%g", "%d", "%r"]),
    st.sampled_from([" ", ",", ", ", ";", "\t"]),
    st.lists(st.lists(st.floats(-1e9, 1e9), min_size=3, max_size=3), min_size=1, max_size=4),
)
def test_the_fast_way_for_plain_tables_gives_the_same(form, separator, rows):
    def read():
        return {path: identity(leaf) for path, leaf in Text(content).leaves().items()}

    content = "\n".join(separator.join(form % x for x in row) for row in rows)
    fast = read()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text._Reader, "_read_as_plain_table", lambda *_: False)
        assert read() == fast


LOG = """run on Monday
step 1  t = 1.50  residual  1.2345E-09
step 2  t = 1000.25  residual -2.0000E-12
"""


@pytest.mark.parametrize(
    ("old", "new", "passes"),
    [
        ("1.2345E-09", "1.2346E-09", True),
        ("1.2345E-09", "1.2347E-09", False),  # the large column hides no other
        ("-2.0000E-12", "-2.0002E-12", False),
        ("1000.25", "1000.26", True),
        ("step 2", "step 3", False),
        ("residual -", "error -", False),
        ("E-12\n", "E-12\nfailed\n", False),
        ("Monday", "Tuesday", True),
        ("  ", "    ", True),
    ],
)
def test_a_log(tmp_path, old, new, passes):
    golden, options = OneGolden(tmp_path), {"ignore": "run on *", "tol": 1e-11}
    golden.record("REGEN", LOG, "a", **options)
    assert golden.check(LOG.replace(old, new), "b", **options).passed is passes


@pytest.mark.parametrize(
    ("form", "last"),
    [("%.6f", 123.456789), ("%.6f", 0.012345), ("%.5e", 1.23456e-9), ("%g", 1.23456)],
)
def test_the_last_digit_may_flip_in_any_row(tmp_path, form, last):
    def table(steps):
        line = form % last
        digits, e, exponent = line.partition("e")
        flipped = f"{digits[:-1]}{int(digits[-1]) - steps}{e}{exponent}"
        return "\n".join([form % 0.0005] * 99 + [flipped])

    golden = OneGolden(tmp_path)
    golden.record("REGEN", table(0), "a", tol=1e-11)
    assert golden.check(table(1), "b", tol=1e-11).passed
    assert not golden.check(table(2), "b", tol=1e-11).passed
    assert not golden.check(table(1), "b", atol=0).passed


def test_rows_move_whole(tmp_path):
    golden, options = OneGolden(tmp_path), {"compare": up_to.order(axis=0), "tol": 1e-11}
    golden.record("REGEN", "id,x\n1,0.5\n2,0.7", "a", **options)
    assert golden.check("id,x\n2,0.7\n1,0.5", "b", **options).passed
    assert not golden.check("id,x\n1,0.7\n2,0.5", "b", **options).passed


def test_a_line_that_is_ignored_may_be_absent(tmp_path):
    golden, options = OneGolden(tmp_path), {"ignore": "WARNING*"}
    golden.record("REGEN", "a 1.5\nb 2.5", "a", **options)
    assert golden.check("a 1.5\nWARNING: slow\nb 2.5", "b", **options).passed
    assert not golden.check("a 1.5\nb 2.6", "b", **options).passed


def test_few_digits_get_no_allowance_and_a_failure_shows_its_line(tmp_path):
    golden = OneGolden(tmp_path)
    golden.record("REGEN", "header\nloss 0.25\nloss 0.12", "a", rtol=1e-9)
    said = failure_text(golden.check("header\nloss 0.25\nloss 0.13", "b", rtol=1e-9))
    assert "line 3:\n      golden: loss 0.12\n         got: loss 0.13" in said
    said = failure_text(golden.check("header\nloss 0.25", "b", rtol=1e-9))
    assert "golden: loss 0.12" in said and "got: (the text has ended)" in said


def test_a_tolerance_for_one_kind_of_line_and_never_for_integers(tmp_path):
    golden, options = OneGolden(tmp_path), {"atol": {"energy*": 5}, "rtol": 0}
    golden.record("REGEN", "energy 1.5 in 3\nforce 1.5", "a", **options)
    assert golden.check("energy 2.5 in 3\nforce 1.5", "b", **options).passed
    assert not golden.check("energy 1.5 in 4\nforce 1.5", "b", **options).passed
    assert not golden.check("energy 1.5 in 3\nforce 2.5", "b", **options).passed


def test_too_many_kinds_of_line_are_refused(monkeypatch):
    monkeypatch.setattr(text, "MOST_COLUMNS", 2)
    with pytest.raises(ValueError, match="more than 2 columns"):
        Text("a 1.5\nb 1.5\nc 1.5").leaves()
