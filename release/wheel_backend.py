"""How pip builds the repository's root: the client's wheel, with a server in it.

The setting `server` names a folder that bundle.py made. Without it, the server is compiled here,
with this system's libraries and for its cards.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from flit_core import buildapi

ROOT = Path(__file__).resolve().parents[1]

Settings = dict[str, str] | None


class UnsupportedOperation(Exception):  # noqa: N818 (PEP 517 names it)
    pass


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    raise UnsupportedOperation("vecreduce's source is installed from a git URL or a clone")


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    folder = Path(metadata_directory).resolve()
    with _in_the_client():
        return str(buildapi.prepare_metadata_for_build_wheel(str(folder)))


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    given = (config_settings or {}).get("server")
    server = Path(given) if given else _compile()
    promise = server / "platform.txt"
    platform = promise.read_text() if promise.exists() else sysconfig.get_platform()
    tag = "py3-none-" + platform.strip().replace("-", "_")

    with tempfile.TemporaryDirectory() as scratch:
        with _in_the_client():
            client = buildapi.build_wheel(scratch)
        _wheel("unpack", "--dest", scratch, Path(scratch, client))
        (description,) = Path(scratch).glob("*/*.dist-info/WHEEL")
        tree = description.parents[1]
        shutil.copytree(server, tree / "vecreduce/_server")
        description.write_text(
            f"Wheel-Version: 1.0\nGenerator: vecreduce\nRoot-Is-Purelib: false\nTag: {tag}\n"
        )
        _wheel("pack", "--dest-dir", wheel_directory, tree)
    return f"{tree.name}-{tag}.whl"


def _compile() -> Path:
    if sys.platform != "linux":
        sys.exit("The server needs Linux. For the client alone, add #subdirectory=client/python")
    folder = ROOT / "build/pip/server"
    if subprocess.run([ROOT / "release/build-native-server.sh", folder]).returncode != 0:
        sys.exit(1)  # it has said why, and a traceback would hide that
    return folder


def _wheel(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "wheel", *arguments], check=True)


@contextlib.contextmanager
def _in_the_client() -> Iterator[None]:
    """flit builds the package of the current folder."""
    before = Path.cwd()
    os.chdir(ROOT / "client/python")
    try:
        yield
    finally:
        os.chdir(before)
