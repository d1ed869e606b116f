"""The files of format 1. Their small bundle also serves tests that need no compiling."""

import hashlib
import json
import platform
from pathlib import Path

import pytest

FORMAT_1 = Path(__file__).with_name("format_1")
BUNDLE = FORMAT_1 / "bundle"
_LIBRARY, _VERSION = platform.libc_ver()

runs_here = pytest.mark.skipif(
    (platform.machine(), _LIBRARY) != ("x86_64", "glibc")
    or tuple(map(int, _VERSION.split("."))) < (2, 34),
    reason="the bundle's code needs x86-64 and glibc 2.34",
)


def sealed(content):
    """Return a manifest's text with the right checksum, worked out as the docs say."""
    rest = {key: value for key, value in content.items() if key != "sha256"}
    checksum = hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()
    return json.dumps(rest | {"sha256": checksum}).encode()
