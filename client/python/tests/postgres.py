"""A PostgreSQL of the tests' own, and a relay that breaks connections to it."""

import atexit
import contextlib
import functools
import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from support import ROOT, need


def find_programs():
    """The folder of PostgreSQL's programs, or None. Debian keeps them off the PATH."""
    found = [
        *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True),
        ROOT / "build/conda/bin/initdb",
        Path(shutil.which("initdb") or ROOT / "initdb"),
    ]
    return next((path.resolve().parent for path in found if path.exists()), None)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Postgres:
    """Runs in a temporary folder, on a free loopback port, until the end of a `with` block.

    Servers log in as a role that owns its databases and has no further rights.
    """

    def __init__(self, *settings):
        self.programs = find_programs()
        if not self.programs:
            need("initdb")
        self.port = free_port()
        self.password = secrets.token_hex(8) + "@/:"
        self._settings = settings
        self._numbers = itertools.count()
        self._folder = Path(tempfile.mkdtemp(prefix="vecreduce-postgres-"))
        self._as_owner = []
        (self._folder / "password").write_text(self.password)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            # Popen's own `user` takes a full fork, which is unsafe while threads are in gRPC.
            self._as_owner = ["setpriv", "--reuid=nobody", "--regid=65534", "--clear-groups"]
            for path in self._folder, self._folder / "password":
                shutil.chown(path, "nobody")
        options = ["-U", "admin", "--pwfile=password", "-A", "password", "-E", "UTF8"]
        initdb = [self.programs / "initdb", "-D", "data", "--no-sync", "--locale=C", *options]
        subprocess.run(
            [*self._as_owner, *initdb], check=True, stdout=subprocess.DEVNULL, cwd=self._folder
        )
        self.start()
        self.sql("postgres", f"CREATE ROLE vecreduce LOGIN PASSWORD '{self.password}'", "admin")

    def start(self):
        settings = [
            "listen_addresses=127.0.0.1",
            f"port={self.port}",
            "unix_socket_directories=",
            *self._settings,
        ]
        command = [self.programs / "postgres", "-D", "data", *(f"--{each}" for each in settings)]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [*self._as_owner, *command], stderr=log, cwd=self._folder
            )
        ready = [self.programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        while subprocess.run(ready, check=False).returncode != 0:
            assert self._process.poll() is None, self.log()
            time.sleep(0.05)

    def crash(self):
        """Stops at once, so that the next start recovers from the write-ahead log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def log(self):
        return (self._folder / "log").read_text()

    def create(self):
        """The name of a new, empty database."""
        name = f"test{next(self._numbers)}"
        self.sql("postgres", f"CREATE DATABASE {name} OWNER vecreduce", "admin")
        return name

    def url(self, database, port=None, user="vecreduce"):
        password = self.password.replace("@", "%40").replace("/", "%2F")
        place = f"127.0.0.1:{port or self.port}/{database}"
        return f"postgresql://{user}:{password}@{place}?sslmode=disable&gssencmode=disable"

    def run(self, program, *arguments, **options):
        """The output of one of PostgreSQL's client programs."""
        command = [self.programs / program, *arguments]
        done = subprocess.run(command, capture_output=True, check=False, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def sql(self, database, statement, user="vecreduce"):
        url = self.url(database, user=user)
        return self.run("psql", "-XAtq", "-c", statement, url, text=True).strip()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.crash()
        shutil.rmtree(self._folder)


@functools.cache
def shared():
    """The one that tests share, each in a database of its own. It ends with the process."""
    postgres = Postgres("fsync=off", "shared_buffers=32MB", "autovacuum=off")
    atexit.register(postgres.__exit__)
    return postgres


STORAGES = ["sqlite", "postgres"]


def storage_flag(storage, folder):
    """The flag for a new, empty store of one of STORAGES. Servers may be restarted with it."""
    if storage == "sqlite":
        return f"--data_dir={folder}"
    return f"--database={shared().url(shared().create())}"


class Wire:
    """Passes TCP connections on to a loopback port, and can cut them or make them fall silent."""

    def __init__(self, port):
        self.refusing = False
        self.bytes = 0
        self.target = port
        self._trap = None
        self._links = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Ends the connections that are open."""
        for link in self._links.copy():
            link.cut()

    def silence(self):
        """The connections that are open stay so, and pass nothing more."""
        for link in self._links.copy():
            link.silent = True

    def trap(self, text, action, deliver):
        """The next client that sends `text` hears no more, and `action` is called with its link.

        The text itself arrives only if `deliver` is true. Returns an event that is then set.
        """
        sprung = threading.Event()
        self._trap = text, action, deliver, sprung
        return sprung

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                with contextlib.suppress(OSError), contextlib.ExitStack() as unused:
                    unused.enter_context(client)
                    if not self.refusing:
                        server = socket.create_connection(("127.0.0.1", self.target))
                        unused.pop_all()
                        self._pass_on(_Link(client, server))

    def _pass_on(self, link):
        self._links.append(link)
        for ends in (link.client, link.server), (link.server, link.client):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=(link, *ends), daemon=True).start()

    def _pump(self, link, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.bytes += len(data)
                trap = self._trap
                if trap and source is link.client and trap[0] in data:
                    _, action, deliver, sprung = trap
                    self._trap, link.silent = None, True
                    if deliver:
                        sink.sendall(data)
                    action(link)
                    sprung.set()
                if not link.silent:
                    sink.sendall(data)
        if not link.silent:
            link.cut()
            with contextlib.suppress(ValueError):
                self._links.remove(link)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(OSError):  # it may be closed already
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()


class _Link:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.silent = False

    def cut(self):
        for end in self.client, self.server:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def __del__(self):
        self.client.close()
        self.server.close()
