"""Print what the tests need on another platform, one requirement a line.

--lowest pins each dependency of the project to the lowest version that it declares.
--lowest-conda does that for Python and torch, under conda-forge's names.
--small gives only those that a machine with NumPy, torch and pytest may lack.
--tests gives all that the whole suite needs, but for torch.
"""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SETTINGS = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
PROJECT = SETTINGS["project"]
FOR_TESTS = ("anyio", "hypothesis", "pandas", "pytest-asyncio", "pytest-xdist", "scipy")


def lowest(requirement: str) -> str:
    return requirement.replace(">=", "==", 1)


def main(option: str = "") -> None:
    if option == "--lowest-conda":
        [torch] = PROJECT["optional-dependencies"]["torch"]
        print("python" + PROJECT["requires-python"].replace(">=", "="))
        print(torch.replace("torch>=", "pytorch-cpu="))
        return
    if option == "--tests":
        groups = SETTINGS["dependency-groups"]
        names = (x for x in (*groups["demo"], *groups["test"]) if isinstance(x, str))
        print(*(name for name in names if not name.startswith("torch")), sep="\n")
        return
    if option == "--small":
        print("hypothesis", "sortedcontainers", "pytest-xdist", "execnet", sep="\n")
        print(
            *(x for x in PROJECT["dependencies"] if not x.startswith(("numpy", "pytest"))), sep="\n"
        )
        return
    for requirement in PROJECT["dependencies"]:
        print(lowest(requirement) if option == "--lowest" else requirement)
    print(*FOR_TESTS, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
