"""The package's source files as they were when it was imported. An upgrade may replace them under a live process."""

from pathlib import Path

PACKAGE = Path(__file__).parent

Sources = dict[str, bytes]  # by path within the package


def read_sources(package: Path = PACKAGE) -> Sources:
    # layouts/ is a symbolic link in a checkout, which a search from above skips.
    paths = {*package.rglob("[!.]*.py"), *(package / "layouts").rglob("[!.]*.py")}
    return {path.relative_to(package).as_posix(): path.read_bytes() for path in paths}


AT_IMPORT = read_sources()
