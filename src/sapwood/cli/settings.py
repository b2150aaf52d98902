"""Reads a command's options from the environment and from `[tool.sapwood]`, for those that have no flag given.

A flag such as `--on-fault skip` is the variable `SAPWOOD_ON_FAULT=skip`, and the key `on-fault = "skip"` in the nearest
`pyproject.toml`. A flag wins over a variable, and a variable over the file.
"""

import os
import tomllib
from collections.abc import Mapping
from typing import Any

Flags = Mapping[str, Mapping[str, Any]]
"""The keywords of `add_argument`, by the option's name."""

_TRUTHS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def read(flags: Flags) -> dict[str, Any]:
    """Give the options that are set. A bad one is a ValueError that says where it stands."""
    found = _from_project(flags)
    for name, flag in flags.items():
        variable = f"SAPWOOD_{name.upper()}"
        if text := os.environ.get(variable):
            found[name] = _converted(text, flag, variable)
    return found


def _from_project(flags: Flags) -> dict[str, Any]:
    path = _nearest_project()
    if path is None:
        return {}
    found = {}
    for key, value in _table_in(path).items():
        name, where = key.replace("-", "_"), f"{path}: [tool.sapwood] {key}"
        if name not in flags:
            known = ", ".join(each.replace("_", "-") for each in flags)
            raise ValueError(f"{where}: there is no such option; expected one of {known}")
        if isinstance(value, list | dict) or (isinstance(value, bool) and "action" not in flags[name]):
            raise ValueError(f"{where}: expected a value that the flag accepts, found {value!r}")
        found[name] = _converted(str(value), flags[name], where)
    return found


def _nearest_project() -> str | None:
    try:
        folder = os.getcwd()
    except OSError:  # the working directory is gone
        return None
    while not os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return path


def _table_in(path: str) -> dict[str, Any]:
    """Read `[tool.sapwood]`. A broken file that does not name Sapwood is another tool's concern."""
    if not os.access(path, os.R_OK):
        return {}
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read()
    if "sapwood" not in text:
        return {}
    try:
        table = tomllib.loads(text).get("tool", {}).get("sapwood", {})
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(table, dict):
        raise ValueError(f"{path}: expected [tool.sapwood] to be a table, found {table!r}")
    return table


def _converted(text: str, flag: Mapping[str, Any], where: str) -> Any:
    if "action" in flag:
        if text.lower() not in _TRUTHS:
            raise ValueError(f"{where}: expected true or false, found {text!r}")
        return _TRUTHS[text.lower()]
    if text not in flag.get("choices", [text]):
        raise ValueError(f"{where}: expected one of {', '.join(flag['choices'])}, found {text!r}")
    try:
        return flag.get("type", str)(text)
    except ValueError:
        expected = "a whole number" if flag["type"] is int else "a number of seconds, auto or none"
        raise ValueError(f"{where}: expected {expected}, found {text!r}") from None
