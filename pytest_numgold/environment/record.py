"""An environment as plain data, and the name under which it is stored."""

import json

import xxhash

Environment = dict[str, str | int | bool]


def environment_id(environment: Environment) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(environment, sort_keys=True).encode())
