"""Where generated tokens fork: how near the tie was, by the scores that the value holds."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pytest_numgold.compare.arrays import coarser
from pytest_numgold.compare.diagnosis.causes import coarsest_fit
from pytest_numgold.compare.differences import Difference, Pattern
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.tolerance import default_tolerance
from pytest_numgold.values.dtypes import Array, float_format, is_integer, largest_value
from pytest_numgold.values.leaf import Shape, Source, partition


class _Choice(NamedTuple):
    token: int
    scores: Array
    dtype: str


@np.errstate(all="ignore")
def diagnose_fork(
    actual: Mapping[str, Source], reference: Mapping[str, Source], found: Difference
) -> tuple[Pattern | None, str | None]:
    """For integers that differ. The scores are known by this alone, whatever their name: on both
    sides, the row of the step that forks has its maximum at the token that was chosen.
    """
    if found.first is None or found.sketched or not is_integer(found.dtype):
        return None, None
    index = found.first.index
    now, was = (_choices(side, found.path, index) for side in (actual, reference))
    for place, recorded in was.items():
        if place in now and now[place].scores.shape == recorded.scores.shape:
            return _verdict(index, place[0], now[place], recorded)
    return None, None


def _choices(
    value: Mapping[str, Source], path: str, index: Shape
) -> dict[tuple[str, str], _Choice]:
    """The rows that choose the token at `index`, by their path and layout."""
    tokens = value[path]
    token = int(_elements(tokens, index, 1)[0])
    choices = {}
    for scores_path, layout, row in _candidates(value, tokens.shape, index):
        source = value[scores_path]
        if 0 <= token < source.shape[-1]:
            scores = _elements(source, (*row, 0), source.shape[-1]).astype(np.float64)
            if scores[token] == scores.max():
                choices[scores_path, layout] = _Choice(token, scores, source.dtype)
    return choices


def _candidates(
    value: Mapping[str, Source], shape: Shape, index: Shape
) -> Iterator[tuple[str, str, Shape]]:
    """The path, the layout and the index of each row that may belong to a token."""
    batch, sequence = shape[:-1], index[:-1]
    # Scores leave out the prompt, so their steps are counted from the end.
    to_the_end = shape[-1] - index[-1] if shape else 1
    for path, source in value.items():
        sides = source.shape[:-1]
        if source.exact or not float_format(source.dtype) or "complex" in source.dtype:
            continue
        if not source.shape or source.shape[-1] < 2:
            continue
        stem, _, last = path.removesuffix("]").rpartition("[")
        is_step = last.isdecimal() and f"{stem}[{int(last) + to_the_end - 1}]" in value
        # A batch of one is often dropped from the tokens alone.
        if is_step and sides in (batch, (1, *batch)):
            if f"{stem}[{int(last) + to_the_end}]" not in value:
                yield path, "an array for each step", (0,) * (len(sides) - len(batch)) + sequence
        elif not shape and math.prod(sides) == 1:
            yield path, "one step", (0,) * len(sides)
        if not shape or not sides:
            continue
        if sides[:-1] in (batch, (1, *batch)):
            outer = (0,) * (len(sides) - 1 - len(batch)) + sequence
            if sides[-1] >= to_the_end:
                yield path, "steps last", (*outer, sides[-1] - to_the_end)
            if 0 < index[-1] <= sides[-1]:
                yield path, "a forward pass", (*outer, index[-1] - 1)
        if sides[1:] in (batch, (1, *batch)) and sides[0] >= to_the_end:
            inner = (0,) * (len(sides) - 1 - len(batch)) + sequence
            yield path, "steps first", (sides[0] - to_the_end, *inner)


def _elements(source: Source, index: Shape, count: int) -> Array:
    """A run of elements, read from the blocks that hold it."""
    start = int(np.ravel_multi_index(index, source.shape)) if index else 0
    spans = partition(source.shape)
    offsets = [at for at, size, _ in spans if at < start + count and start < at + size]
    run = np.concatenate([block.copy() for block in source.blocks(set(offsets))])
    return run[start - offsets[0] :][:count]


def _verdict(index: Shape, path: str, now: _Choice, was: _Choice) -> tuple[Pattern, str]:
    lead = was.scores[was.token] - was.scores[now.token]
    dtype = coarser(now.dtype, was.dtype)
    largest = largest_value(dtype)
    both = (np.abs(now.scores) < largest) & (np.abs(was.scores) < largest)
    moved = np.abs(now.scores - was.scores)[both].max(initial=0)
    # transformers hands out the scores of a bfloat16 model as float32.
    dtype = coarsest_fit([now.scores[both], was.scores[both]], dtype) or dtype
    noise = default_tolerance(dtype, Defaults()) * np.abs(was.scores[both]).max(initial=0)
    step = f" at [{', '.join(map(str, index))}]" if index else ""
    facts = (
        f"token {now.token} in place of {was.token}{step}, which led by {lead:.2g} in the "
        f"reference's value{path}; those scores moved by up to {moved:.2g}, and rounding in "
        f"{dtype} explains {noise:.2g}"
    )
    if moved <= noise and both[now.token] and both[was.token]:
        return Pattern.NEAR_TIE, (
            f"a near tie: {facts}. Every later token follows from it, so assert the logits of a "
            "fixed sequence instead"
        )
    return Pattern.OTHER_SCORES, f"other scores, not only a tie: {facts}"
