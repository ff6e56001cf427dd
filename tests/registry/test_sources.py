import shutil
import sys

import pytest

from cute_kernels import planning
from cute_kernels.registry.sources import PACKAGE, kernel_sources, source_digest

from .support import gemm_spec


@pytest.fixture
def package(tmp_path):
    """As a wheel installs it: layouts/ is a real folder."""
    return shutil.copytree(PACKAGE, tmp_path / "cute_kernels", ignore=shutil.ignore_patterns("__pycache__"))


def digest(package):
    return source_digest.__wrapped__(package)


def test_the_digest_is_the_same_from_a_checkout_a_wheel_and_crlf_files(package):
    assert digest(package) == digest(PACKAGE)
    for path in package.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    assert digest(package) == digest(PACKAGE)


def test_the_sources_include_every_layout_and_the_modules_that_define_specs():
    specs = (gemm_spec(), *planning.copy_kernels("bfloat16"))
    modules = {sys.modules[type(spec).__module__].__name__.removeprefix("cute_kernels.") for spec in specs}
    expected = {f"{module.replace('.', '/')}.py" for module in modules}
    expected |= {f"layouts/{path.name}" for path in (PACKAGE / "layouts").glob("*.py")}
    assert expected | {"layouts/im2col.py", "epilogue/tree.py", "specs/kernel.py", "kernels/compile.py"} <= set(
        kernel_sources()
    )


@pytest.mark.parametrize(
    ("name", "matters"),
    [
        ("layouts/fast_divmod.py", True),
        ("kernels/compile.py", True),
        ("epilogue/tree.py", True),
        ("cli/lookup.py", False),
    ],
)
def test_only_what_shapes_a_binary_changes_the_digest(package, name, matters):
    before = digest(package)
    with (package / name).open("a") as file:
        file.write("CHANGED = 1\n")
    assert (digest(package) != before) == matters
