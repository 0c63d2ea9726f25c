"""Runs the snippets of the README and the docs as written, but for the server's address."""

import json
import os
import re
import shlex
import sys

import pytest

from support import PACKAGE, ROOT, SERVER, need, run

ADDRESS = re.compile(r"(127\.0\.0\.1|localhost):50051|HOST:PORT")
# What installs, builds or serves is left to ./run and test_package.py.
CLIENT_COMMAND = re.compile(r"(grpcurl|vecreduce|call|printf|echo)\b(?!-| serve)")


def snippets(page, language, address):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert blocks
    return ADDRESS.sub(address, "".join(blocks))


def commands(script):
    """Whole commands, which a quote or a backslash may carry over several lines."""
    command = ""
    for line in script.splitlines(keepends=True):
        command += line
        try:
            shlex.split(command, comments=True)
        except ValueError:
            continue
        if not line.rstrip().endswith(("\\", "|")):
            yield command
            command = ""


def environment(address):
    return os.environ | {
        "VECREDUCE_SERVER": str(SERVER),
        "PYTHONPATH": str(PACKAGE / "src"),
        "VECREDUCE_ADDRESS": address,
    }


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/clients.md",
        "docs/install.md",
        "docs/queries.md",
        "docs/tables.md",
        "client/python/README.md",
    ],
)
def test_python(client, tmp_path, page):
    code = snippets(page, "python", client.address)
    out = run(sys.executable, "-c", code, cwd=tmp_path, env=environment(client.address))
    for promised in re.findall(r"print\(.*\)  # ([\[(].*[\])])$", code, re.M):
        assert "".join(promised.split()) in "".join(out.split())


@pytest.mark.parametrize("page", ["README.md", "docs/clients.md", "docs/command.md"])
def test_shell(client, tmp_path, page):
    need("grpcurl")
    script = snippets(page, "(?:sh|bash)", client.address)
    chosen = "".join(filter(CLIENT_COMMAND.match, commands(script)))
    assert chosen
    define = f'vecreduce() {{ {shlex.quote(sys.executable)} -m vecreduce "$@"; }}\n'
    run(
        "bash",
        "-euo",
        "pipefail",
        "-c",
        define + chosen,
        cwd=tmp_path,
        env=environment(client.address),
    )


@pytest.mark.parametrize(("page", "least"), [("docs/api.md", 10), ("docs/groups.md", 7)])
def test_the_references_show_the_real_replies(client, page, least):
    need("grpcurl")
    define = next(commands(snippets("docs/api.md", "sh", client.address)))
    checked = 0
    for command in commands(snippets(page, "sh", client.address)):
        if command.startswith("call "):
            out = run("bash", "-c", define + command)
        elif shown := re.fullmatch(r"# ([\w.]+): (\[.*\])\n", command):
            tensor = json.loads(out)
            for field in shown[1].split("."):
                tensor = tensor[field]
            elements = tensor.get("floats") or tensor.get("doubles") or tensor["ints"]
            assert list(map(float, elements)) == pytest.approx(json.loads(shown[2]))
            checked += 1
    assert checked >= least


def test_the_integrations(client, capsys):
    for framework in ("haystack", "langchain_core", "sklearn"):
        pytest.importorskip(framework)
    code = snippets("docs/integrations.md", "python", client.address)
    exec(code, {})  # here, where those slow imports have been done
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print\(.*\)  # (.*)$", code, re.M)
