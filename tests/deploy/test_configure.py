"""What `./run serve` and CMake make of a machine's compilers and cards, which scripts stand for.

The project is cut down to `run`, cmake/ and a server that prints how it was configured.
"""

import os
import shutil
import subprocess

import pytest

from support import ROOT

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(vecreduce LANGUAGES CXX)
set(VECREDUCE_SERVER ON)
# A made-up nvcc can neither compile nor show where its libraries are.
macro(enable_language)
endmacro()
set(CMAKE_MODULE_PATH ${PROJECT_BINARY_DIR})
file(TOUCH ${PROJECT_BINARY_DIR}/FindCUDAToolkit.cmake)
include(cmake/Compilers.cmake)
include(cmake/Cuda.cmake)
file(WRITE ${PROJECT_BINARY_DIR}/chosen "${why_no_cuda}${CMAKE_CUDA_ARCHITECTURES}")
set(server ${PROJECT_BINARY_DIR}/bin/vecreduce-server)
file(WRITE ${server} "#!/bin/sh\\necho cuda=${VECREDUCE_CUDA}; cat ${PROJECT_BINARY_DIR}/chosen")
file(CHMOD ${server} PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
add_custom_target(vecreduce-server)
"""


class Machine:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "cmake", folder / "cmake")
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        shutil.copy(ROOT / "run", folder)
        (folder / "CMakeLists.txt").write_text(PROJECT)
        (folder / "programs").mkdir()
        self.program("apt-get", "exit 1")
        self.program("dpkg-query", "printf installed")

    def program(self, name, script):
        path = self.folder / "programs" / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def has(self, toolkit, cards, compiling="exit 0"):
        banner = f"Cuda compilation tools, release {toolkit}, V{toolkit}.131"
        known = [70, 75, 80, 89, 90, *([100, 120] if toolkit in ("12.8", "13.0") else [])]
        listing = f"printf 'compute_%s\\n' {' '.join(map(str, known))}"
        cases = f"--version) echo '{banner}';; --list-gpu-arch) {listing};; *) {compiling};;"
        self.program("nvcc", f"case $1 in {cases} esac" if toolkit else "exit 127")
        no_driver = "echo 'Failed to initialize NVML: version 580.65 mismatch'; exit 18"
        self.program("nvidia-smi", f"printf '%s\\n' {cards}" if cards else no_driver)

    def serve(self, **variables):
        path = f"{self.folder}/programs:{os.environ['PATH']}"
        command, env = [self.folder / "run", "serve"], {"PATH": path, **variables}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout, " ".join(done.stderr.split())


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("toolkit", "cards", "architectures"),
    [
        ("12.5", "7.5", "75-real"),
        ("12.10", "9.0 9.0", "90a-real"),
        ("13.0", "8.9 12.0", "89-real;120-real"),
        ("12.8", "7.0 8.0", "80-real"),
        ("13.0", "", "90a-real"),
    ],
)
def test_kernels_are_built_for_the_cards_that_can_run_them(machine, toolkit, cards, architectures):
    machine.has(toolkit, cards)
    assert machine.serve()[:2] == (0, f"cuda=1\n{architectures}")


NEW_GCC = """echo 'host_config.h:143:2: error: #error -- "unsupported" GNU version!' >&2; exit 1"""


@pytest.mark.parametrize(
    ("has", "reason"),
    [
        (("", "9.0"), "nvcc was not found"),
        (("11.8", "8.0"), "CUDA Toolkit 11.8, and 12.5 or later is needed"),
        (("12.4", "9.0"), "CUDA Toolkit 12.4, and 12.5 or later is needed"),
        (("12.8", "7.0"), "compute capability 7.0 is too old"),
        (("12.6", "12.0"), "compute capability 12.0 needs a later CUDA Toolkit than 12.6"),
        (("12.5", "9.0", NEW_GCC), "GNU version"),
    ],
)
def test_the_cpu_serves_with_a_reason_unless_cuda_was_demanded(machine, has, reason):
    machine.has(*has)
    status, served, said = machine.serve(CMAKE_ARGS="-DVECREDUCE_CUDA=ON")
    assert status != 0
    assert served == ""
    assert "VECREDUCE_CUDA is on, but" in said
    assert reason in said

    status, served, said = machine.serve()
    assert status == 0
    assert served.startswith("cuda=0")
    assert reason in said
    assert reason in served
    assert '"' not in served


def test_a_toolkit_that_is_installed_later_is_used(machine):
    machine.has("12.0", "8.0")
    assert machine.serve()[1].startswith("cuda=0")
    machine.has("12.8", "8.0")
    assert machine.serve()[1] == "cuda=1\n80-real"


def test_cuda_that_was_turned_off_stays_off(machine):
    machine.has("13.0", "9.0")
    assert machine.serve(CMAKE_ARGS="-DVECREDUCE_CUDA=OFF")[1].startswith("cuda=0")
    assert machine.serve()[1] == "cuda=0\nVECREDUCE_CUDA is off"


def test_named_architectures_replace_the_machines_and_must_all_be_possible(machine):
    machine.has("13.0", "7.0")
    demand = {"CMAKE_ARGS": "-DVECREDUCE_CUDA=ON"}
    assert "7.0 is too old" in machine.serve(CUDAARCHS="70;80", **demand)[2]
    named = "75-real;120-virtual"
    assert machine.serve(CUDAARCHS=named, **demand)[1] == f"cuda=1\n{named}"


def test_an_old_compiler_is_refused(machine):
    machine.program("old-g++", 'exec g++ -U__GNUC__ -D__GNUC__=11 "$@"')
    status, _, said = machine.serve(CXX="old-g++")
    assert status != 0
    assert "needs GCC 12 or Clang 16" in said
