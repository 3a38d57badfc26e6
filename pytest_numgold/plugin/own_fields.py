"""The fields that a project adds to the environment through the hook."""

import json
from collections.abc import Mapping

import pytest

from pytest_numgold.errors import GoldenError

__tracebackhide__ = True


def own_fields(config: pytest.Config) -> dict[str, str | int | bool]:
    from pytest_numgold.environment.fields import PROJECT

    fields: dict[str, str | int | bool] = {}
    for answer in config.hook.pytest_numgold_environment(config=config):
        if not isinstance(answer, Mapping):
            raise GoldenError(f"pytest_numgold_environment must return a dict, not {answer!r}")
        for name, value in answer.items():
            try:
                text = str(value) if isinstance(value, str) else json.dumps(value, sort_keys=True)
            except TypeError as error:
                raise GoldenError(f"pytest_numgold_environment's field {name!r}: {error}") from None
            fields[f"{PROJECT}{name}"] = text
    return fields
