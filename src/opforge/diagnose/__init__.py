"""Checks a machine, a binary or a change of headers: `opforge doctor` and `opforge abi`."""
