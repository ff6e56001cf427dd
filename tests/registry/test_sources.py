import ast
import sys
from itertools import pairwise

import pytest

from cute_kernels import planning
from cute_kernels.registry.sources import code, digest, kernel_sources, source_digest
from cute_kernels.snapshot import AT_IMPORT, PACKAGE, read_sources

from .support import copy_package, gemm_spec

AWKWARD = rb'''#!/usr/bin/env python
"""A docstring with a # and a "quote" and an unmatched (."""
from .. import (  # why
    stored,
    # errors,
)

def f(a, b="# kept", c='it\'s ) "'):
    r"""Raw \""" docstring."""
    "a string" + a
    text = f"""{a!r:>{b}} # kept

    """
    both = (
        "alone on its line, and no docstring"
        'nor this'
    )
    total = a + \
        "continued"
    return "\\", '', ""  # it's gone
'''


def test_the_digest_is_the_same_from_a_checkout_a_wheel_and_crlf_files(tmp_path):
    wheel = read_sources(copy_package(tmp_path))
    crlf = {name: text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for name, text in wheel.items()}
    assert digest(wheel) == digest(crlf) == source_digest()


def test_the_digest_is_the_same_on_every_python():
    assert (
        digest({"kernels/awkward.py": AWKWARD, "stored.py": b"A = 1", "errors.py": b"B = 2"})[:16] == "39528a29b94c9f51"
    )


def without_prose(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for field, body in ast.iter_fields(node):
            if field in ("body", "orelse", "finalbody") and isinstance(body, list):
                body[:] = [s for s in body if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))]
    return ast.dump(tree)


def test_nothing_but_prose_is_left_out():
    def indent(line):
        return line[: len(line) - len(line.lstrip())]

    for name, source in {**kernel_sources(AT_IMPORT), "awkward": AWKWARD}.items():
        lines = [*code(source), ""]
        # A body that was only a docstring needs one again.
        filled = [
            f"{line} ''" if line.endswith(":") and len(indent(following)) <= len(indent(line)) else line
            for line, following in pairwise(lines)
        ]
        assert without_prose("\n".join(filled)) == without_prose(source), name


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        (b"  # why", b"", False),
        (b"    # errors,\n", b"", False),
        (b"A docstring", b"Another\ndocstring", False),
        (b'    r"""Raw \\""" docstring."""\n', b"\n\n", False),
        (b"    total", b"    # it's (new\n    total", False),
        (b'"# kept"', b'"# changed"', True),
        (b"# kept\n\n", b"# kept\n", True),
        (b"no docstring", b"data", True),
        (b"continued", b"changed", True),
        (b"    return", b"return", True),
    ],
)
def test_code_changes_the_digest_and_prose_does_not(old, new, matters):
    assert AWKWARD.count(old) == 1
    assert (digest({"kernels/a.py": AWKWARD.replace(old, new)}) != digest({"kernels/a.py": AWKWARD})) == matters


def test_the_sources_include_every_layout_and_the_modules_that_define_specs():
    specs = (gemm_spec(), *planning.copy_kernels("bfloat16"))
    modules = {sys.modules[type(spec).__module__].__name__.removeprefix("cute_kernels.") for spec in specs}
    expected = {f"{module.replace('.', '/')}.py" for module in modules}
    expected |= {f"layouts/{path.name}" for path in (PACKAGE / "layouts").glob("*.py")}
    assert expected <= set(kernel_sources(AT_IMPORT))


def test_a_packages_init_counts_and_so_does_what_it_imports():
    package = {
        "kernels/a.py": b"from ..b.c import d",
        "b/c.py": b"",
        "b/__init__.py": b"from . import e",
        "b/e.py": b"",
    }
    assert kernel_sources({**package, "b/unused.py": b""}) == package


@pytest.mark.parametrize(
    ("name", "matters"),
    [
        ("layouts/fast_divmod.py", True),
        ("kernels/compile.py", True),
        ("epilogue/tree.py", True),
        ("specs/__init__.py", True),
        ("stored.py", True),
        ("cli/lookup.py", False),
        ("planning/planner.py", False),
    ],
)
def test_only_what_shapes_a_binary_changes_the_digest(name, matters):
    assert (digest({**AT_IMPORT, name: AT_IMPORT[name] + b"CHANGED = 1\n"}) != source_digest()) == matters
