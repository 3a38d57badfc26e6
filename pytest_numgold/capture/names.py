"""These functions name the values that a review sees. A name is the same in every version."""

OUTCOME = "its outcome"
# It has passed, skipped or failed an assertion, or else it has raised an error.
PASSED, SKIPPED, FAILED, RAISED = "passed", "skipped", "failed", "raised an error"
DRAWN = "its values, since Hypothesis draws other inputs in each run"  # are left out

_VARIABLE = "the variable "
_GLOBAL = "the global "
_AFTER_CALL = " after the call at "


def argument_name(parameter: str, place: str) -> str:
    return f"{parameter}{_AFTER_CALL}{place}"


def variable_name(variable: str) -> str:
    return f"{_VARIABLE}{variable}"


def global_name(module: str, variable: str) -> str:
    return f"{_GLOBAL}{module}.{variable}"


def is_global(name: str) -> bool:
    return name.startswith(_GLOBAL)


def is_variable(name: str) -> bool:
    return name.startswith(_VARIABLE)


def place_of_argument(name: str) -> str:
    """Return the place in the name of an argument, or "" for any other name."""
    return name.partition(_AFTER_CALL)[2]


def place_of_result(name: str) -> str:
    """Return the place in the name of a call's result, or "" for any other name."""
    function, _, place = name.partition("() at ")
    return "" if " " in function else place
