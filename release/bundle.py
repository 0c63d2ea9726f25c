"""Makes a folder of the server, the libraries that it loads, and their licences.

Usage: bundle.py SERVER CONDA_PREFIX FOLDER

It fails unless the folder needs nothing from the system but a glibc as old as GLIBC.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

GLIBC = (2, 28)
_PARTS_OF_GLIBC = re.compile(r"(ld-linux-x86-64|lib(c|dl|m|pthread|resolv|rt|util))\.so\.\d")
# Packages that are compiled or linked into the server, where they are installed.
_BUILT_IN = ["cuda-cccl_linux-64", "cuda-cudart-static_linux-64", "fmt", "libhwy"]

Package = dict[str, Any]


def bundle(built: Path, prefix: Path, folder: Path) -> None:
    packages = [json.loads(record.read_text()) for record in prefix.glob("conda-meta/*.json")]
    owners = {file: package for package in packages for file in package["files"]}
    used = {package["name"]: package for package in packages if package["name"] in _BUILT_IN}
    shutil.rmtree(folder, ignore_errors=True)
    for part in ("bin", "lib", "licenses"):
        (folder / part).mkdir(parents=True)

    server = folder / "bin" / built.name
    shutil.copy(built, server)
    # Unlike a RUNPATH, an RPATH comes before the user's LD_LIBRARY_PATH.
    _run("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", server)
    files = [server]
    for file in files:  # grows as libraries are found
        _audit(file)
        for name in _run("patchelf", "--print-needed", file).split():
            copy = folder / "lib" / name
            if _PARTS_OF_GLIBC.fullmatch(name) or copy.exists():
                continue
            path = str((prefix / "lib" / name).resolve().relative_to(prefix))
            if path not in owners:
                sys.exit(f"{file.name} needs {name}, which no package in toolchain.txt has")
            package = used.setdefault(owners[path]["name"], owners[path])
            # The installed file has this machine's prefix written into it, where OpenSSL, for
            # one, would look for settings and modules. The downloaded file has not.
            _run("strip", "--strip-unneeded", "-o", copy, _downloaded(package) / path)
            files.append(copy)

    _copy_licences([used[name] for name in sorted(used)], folder / "licenses")
    (folder / "platform.txt").write_text("manylinux_{}_{}_x86_64\n".format(*GLIBC))
    _run("chmod", "-R", "a+rX", folder)
    print(f"{folder} holds {_run(server, '--version').strip()} and {len(files) - 1} libraries")


def _audit(file: Path) -> None:
    needs = _run("readelf", "--version-info", "--wide", file)
    for version in re.findall(r"Name: GLIBC_(\S+)", needs):
        if not version[0].isdigit() or tuple(map(int, version.split("."))) > GLIBC:
            sys.exit(f"{file.name} needs GLIBC_{version}, which is later than the wheel promises")
    for path in _run("patchelf", "--print-rpath", file).strip().split(":"):
        if path and not path.startswith("$ORIGIN"):
            sys.exit(f"{file.name} would look for libraries in {path}")


def _copy_licences(packages: list[Package], folder: Path) -> None:
    index = [
        "The server is built with these packages from conda-forge. Each one's recipe, at",
        "https://github.com/conda-forge, names its source. Those in lib/ can be replaced.\n",
    ]
    for package in packages:
        name, licence = package["name"], package["license"]
        texts = [p for p in _downloaded(package).glob("*/licenses") if p.is_dir()]
        if not texts and licence != "blessing":  # SQLite is in the public domain
            sys.exit(f"{name} comes without the text of its licence, {licence}")
        for text in texts:
            shutil.copytree(text, folder / name, dirs_exist_ok=True)
        index.append(f"{name} {package['version']} {package['build']}: {licence}")
    (folder / "README.txt").write_text("\n".join(index) + "\n")


def _downloaded(package: Package) -> Path:
    folder = Path(package["extracted_package_dir"])
    if not folder.exists():
        sys.exit(f"micromamba's cache no longer has {folder}; remove build/release, and run again")
    return folder


def _run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    bundle(*(Path(argument).resolve() for argument in sys.argv[1:]))
