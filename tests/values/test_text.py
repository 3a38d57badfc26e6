"""Text: words are exact, and numbers take the tolerance."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from one_golden import OneGolden
from pytest_numgold import up_to
from pytest_numgold.compare.rule import Rules
from pytest_numgold.compare.values import Comparison
from pytest_numgold.report.failure import failure_text
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.text import SPELLING, WORDS, Text, scanning, tables
from pytest_numgold.values.walk import flatten_ignoring


def parsed(line):
    leaves = Text(line).leaves()
    numbers = [x.array.item() for x in leaves.values() if not x.is_label]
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
        ("1.5e-400 2.5e+999 3e-310", "{} e {} {} e {} {}", [1.5, -400, 2.5, 999, 3e-310]),
        ("T=1e5, done in 3.", "T= {} , done in {}", [1e5, 3.0]),
    ],
)
def test_a_line_is_split(line, words, numbers):
    assert parsed(line) == (words, numbers)


@given(
    st.sampled_from(["%.18e", "%12.4f", "%g", "%d", "%r", "%+.3e", "%#.0f", "%012.0f"]),
    st.sampled_from([" ", ",", ", ", ";", "\t"]),
    st.lists(
        st.lists(
            st.floats(-1e9, 1e9) | st.floats(allow_nan=False, allow_infinity=False),
            min_size=3,
            max_size=3,
        ),
        min_size=1,
        max_size=4,
    ),
)
def test_the_fast_way_for_plain_tables_gives_the_same(form, separator, rows):
    def read():
        return {path: identity(leaf) for path, leaf in Text(content).leaves().items()}

    content = "\n".join(separator.join(form % x for x in row) for row in rows)
    fast = read()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanning, "_scan_plain_table", lambda _: None)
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
        ("  ", "    ", False),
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
    monkeypatch.setattr(tables, "MOST_COLUMNS", 2)
    with pytest.raises(ValueError, match="more than 2 columns"):
        Text("a 1.5\nb 1.5\nc 1.5").leaves()


def passes(old, new, is_csv=False, **rule):
    now, was = (Text(x, is_csv).leaves() for x in (new, old))
    return not Comparison(Rules(rule), diagnoses=False).run_live(now, was, bitwise=False)


def bits(content):
    return {path: identity(leaf) for path, leaf in Text(content).leaves().items()}


PIECES = [
    *"0 1 5 9 00 05 . . , ; : - + e E D e-400 e+01 nan inf x é {} \t \udcb0".split(" "),  # noqa: SIM905
    *[" ", " ", "   ", "\n", "\n", "1.5", "-0.0", "2.50", "1234.5671", "0.1234567890123456789"],
]


@pytest.mark.parametrize("seed", range(4))
def test_different_texts_have_other_bits_and_never_pass_without_a_tolerance(seed):
    draw = random.Random(seed)
    for _ in range(250):
        pieces = draw.choices(draw.choice([PIECES, [*PIECES[:12], " "]]), k=draw.randint(1, 12))
        old = "".join(pieces)
        # One piece or one character is inserted, replaced or deleted.
        edited = pieces if draw.random() < 0.5 else list(old)
        at = draw.randrange(len(edited))
        edited[at : at + draw.randint(0, 1)] = draw.choices(PIECES, k=draw.randint(0, 1))
        old, new = old + "\n", "".join(edited) + "\n"
        is_same = old == new
        assert (bits(old) == bits(new)) is is_same, (old, new)
        assert passes(old, new, draw.random() < 0.5, atol=0) is is_same, (old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("train:\n  test:\n    loss: 0.5", "train:\ntest:\n    loss: 0.5"),
        ("train:\n    loss: 0.5", "train:\n  loss: 0.5"),
        ("  a    b    c\n1.0  2.0", "  a    b    c\n1.0       2.0"),
        ("x;y\n1;1,05", "x;y\n1;1,5"),
        ("1,05\n1,2.5", "1,5\n1,2.5"),
        ("x;y\n1;-0,25", "x;y\n1;0,25"),
        ("dec -00:30:11.2", "dec 00:30:11.2"),
        ("dec -00:30:11.2", "dec +00:30:11.2"),
        ("dec -0 30 11.2", "dec  0 30 11.2"),
        ("id 007", "id 7"),
        ("p = 1.5e-400", "p = 1.5e-900"),
        ("p = 1.5e400", "p = 9.5e400"),
        ("a\n\nb", "a\nb"),
    ],
)
@pytest.mark.parametrize("rounding", [("", ""), ("0.3", "0.30000000000001")])
def test_what_lies_beside_the_values_counts_under_a_tolerance(old, new, rounding):
    old, new = (f"{text}\nsum {total}\n" for text, total in zip((old, new), rounding, strict=True))
    assert not passes(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("  9.99999  0.00000", " 10.00000 -0.00000"),
        ("1.5 0.000", "1.5-0.000"),
        ("0.3,1.5", "0.30000000000000004,1.5"),
        ("0.3 eV                   done", "0.30000000000000004 eV   done"),
        ("      (10.00000,2.5)", "       (9.99999,2.5)"),
        ("x 009.99999", "x 010.00000"),
        ("x  nan 1.5", "x -nan 1.5"),
        ("1.2345678901234567890123456789", "1.2345678901234567890123456711"),
        ("1234.5671234.568  9.999", "1234.5671234.569  9.999"),
        (str(np.array([[1.5, 0.0], [2.5, 1]])), str(np.array([[1.5, -0.0], [2.5, 1]]))),
    ],
)
def test_spaces_and_signs_make_way_for_rounding(old, new):
    assert passes(old, new) and passes(new, old)
    assert not passes(old, new, atol=0)


def test_digits_beyond_float64_count_under_a_tolerance_that_is_finer():
    assert not passes("1.00000000000000000000001", "1.00000000000000000000002", tol=1e-30)


def test_a_bitwise_failure_of_the_spelling_alone_is_shown(tmp_path):
    golden = OneGolden(tmp_path)
    golden.record("REGEN", "x\ndec -00:30:11.2\n0.12345678901234567891", "a")
    said = failure_text(golden.check("x\ndec 00:30:11.2\n0.12345678901234567891", "a"))
    assert "line 2:\n      golden: dec -00:30:11.2\n         got: dec 00:30:11.2" in said
    said = failure_text(golden.check("x\ndec -00:30:11.2\n0.12345678901234567892", "a"))
    assert "digits beyond" in said


def test_a_column_whose_sampled_rows_are_whole_keeps_its_fractions():
    rows = ["1"] * 1000
    rows[501] = "1.5"
    column = Text("\n".join(rows)).leaves()["['{}'][0]"]
    assert column.array[501] == 1.5 and not column.exact


def field(size):
    return "".join(f"{size * x:.7e}\n" for x in (1.1, 1.2, 1.3))


@pytest.mark.parametrize(
    "layout",
    [
        "SCALARS p double 1\nLOOKUP_TABLE default\n{}SCALARS q double 1\nLOOKUP_TABLE default\n{}",
        "field 1\n{}field 2\n{}",
        "{}\n{}",
    ],
)
def test_each_block_has_its_own_magnitude(layout):
    old = layout.format(field(1e5), field(1e-7))
    assert not passes(old, layout.format(field(1e5), field(1.01e-7)), tol=1e-9)
    assert passes(old, layout.format(field(1e5), field(1.00000005e-7)), tol=1e-9)


def test_lines_with_words_have_a_magnitude_under_each_heading():
    text = "pressure:\n  max: 100000.5\ntracer:\n  max: {}\n"
    assert not passes(text.format(1.5e-7), text.format(2.5e-7), tol=1e-9)


def test_the_frames_of_a_long_series_share_a_table_for_each_field():
    def series(tracer):
        return f"p\ntable\n{field(1e5)}q\ntable\n{field(tracer)}" * 200

    assert len(Text(series(1e-7)).leaves()) < 10
    assert not passes(series(1e-7), series(2e-7), tol=1e-9)


def test_a_row_with_a_gap_doesnt_end_a_block():
    assert len(Text("1.5,2.5\n1.5,NA\n1.5,2.5\n").leaves()["['{} , {}'][0]"].array) == 2


def test_a_block_of_small_numbers_may_flip_its_last_digit_like_the_others():
    text = "forces\n1.234567\n0.500000\nforces\n0.000012\n{}\n"
    assert passes(text.format("0.000003"), text.format("0.000004"))
    assert not passes(text.format("0.000003"), text.format("0.000005"))


@pytest.mark.parametrize(
    ("encoding", "content"),
    [
        ("latin-1", "T [°C],n\n7.5123{},1\n"),
        ("utf-8-sig", "n;T\r\n1;7,5123{}\r\n"),
        ("cp1252", 'T;€\n"-1.007,5123{}";1.000\n'),
        ("utf-8", "n;T\n1;1\u202f007,5123{}\n"),
        ("utf-8", "T;n\n7,5123{}E-05;1\n"),
    ],
)
def test_a_csv_as_people_save_it_takes_the_tolerance(tmp_path, encoding, content):
    def saved(digit, content=content):
        (path := tmp_path / "a.csv").write_bytes(content.format(digit).encode(encoding))
        return path

    golden = OneGolden(tmp_path)
    golden.record("REGEN", saved(4), "a")
    assert golden.check(saved(5), "b").passed
    assert "5123" in failure_text(golden.check(saved(6), "b"))
    assert not golden.check(saved(5), "a").passed
    if "1.000" in content:  # a count, whose last digit is no rounding
        assert not golden.check(saved(4, content.replace("1.000", "1.001")), "b").passed


def test_only_a_csv_has_decimal_commas():
    assert not passes("10,200;30,400", "10,200;30,401")
    assert passes("10,200;30,400", "10,200;30,401", is_csv=True)


def test_what_isnt_text_is_exact_and_its_failure_says_why(tmp_path):
    golden = OneGolden(tmp_path)
    (path := tmp_path / "a.csv").write_text("7.51234", "utf-16")
    golden.record("REGEN", path, "a")
    path.write_text("7.51235", "utf-16")
    said = failure_text(golden.check(path, "b"))
    assert "isn't text" in said and "atol=" not in said


@pytest.mark.parametrize("log", ["a log", "z log"])
def test_a_glob_that_matches_a_file_drops_no_lines(tmp_path, log):
    def result(step):
        (out / "summary.txt").write_text(f"done\ntime step {step}\n")
        return {"out": out, log: "done\ntime left 1.5\n"}

    (out := tmp_path / "out").mkdir()
    (out / "timers.txt").write_text("0.31 s")
    golden = OneGolden(tmp_path)
    golden.record("REGEN", result(1.5), "a", ignore="time*")
    (out / "timers.txt").write_text("0.97 s")
    for machine in "ab":
        assert golden.check(result(1.5), machine, ignore="time*").passed
        assert not golden.check(result(2.5), machine, ignore="time*").passed
        assert not golden.check(
            result(1.5) | {log: "done\ntime left 2.5\n"}, machine, ignore="time*"
        ).passed


def test_an_ignored_column_leaves_no_trace_in_the_bits():
    def read(loss, seconds):
        leaves = flatten_ignoring(f"loss {loss} in {seconds:8} s\n", ["loss {} in {} s.1"]).leaves
        assert SPELLING in leaves
        return {path: identity(leaf) for path, leaf in leaves.items()}

    assert read(0.5, 1.5) == read(0.5, 120) != read(0.6, 1.5)


@pytest.mark.parametrize("new", ["7.25", "failed", "x" * 400 + "y"])
def test_a_long_line_is_shown_where_it_differs(tmp_path, new):
    golden, line = OneGolden(tmp_path), "0.5 " * 500 + "{}" + " 0.5" * 500 + "\n"
    golden.record("REGEN", line.format("x" * 401 if "x" in new else "0.5"), "a")
    [found] = (x for x in golden.check(line.format(new), "b").differences if x.failed)
    assert new[-4:] in found.line.actual and new[-4:] not in found.line.expected
    assert len(found.line.actual) < 120


def test_rows_may_move_with_their_spaces_but_keep_their_zeros(tmp_path):
    golden, options = OneGolden(tmp_path), {"compare": up_to.order(axis=0)}
    golden.record("REGEN", "07     0.5\n10 -1000.5\n", "a", **options)
    assert golden.check("10 -1000.5\n07     0.5\n", "b", **options).passed
    assert not golden.check("10 -1000.5\n7     0.5\n", "b", **options).passed


def test_a_text_may_be_stored_as_a_sketch(tmp_path):
    numbers = np.random.default_rng(0).random(40_000)

    def text(values):
        return "\n".join(map(repr, values.tolist()))

    golden = OneGolden(tmp_path)
    golden.record("REGEN", text(numbers), "a", store="sketch")
    assert golden.check(text(np.nextafter(numbers, 1)), "b", store="sketch").passed
    assert not golden.check(text(numbers * 1.001), "b", store="sketch").passed
