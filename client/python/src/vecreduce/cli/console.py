"""What the command says on standard error: failures, notes and progress."""

import contextlib
import importlib
import sys
from collections.abc import Iterator

from vecreduce._plan import Progress


class UsageError(Exception):
    """Something that the user can put right. The message says what, in one line."""


def say(message: str) -> None:
    """One line, whatever the file names and cells in it hold."""
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)
    print(f"vecreduce: {line}", file=sys.stderr)


def note(message: str) -> None:
    say(f"note: {message}")


def quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:37] + "...")


def listed(names: list[str]) -> str:
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(map(quoted, names[:8])) + more


def require(purpose: str, *packages: str) -> None:
    try:
        for package in packages:
            importlib.import_module(package)
    except ImportError:
        raise UsageError(
            f"{purpose} needs more packages: pip install {' '.join(packages)}"
        ) from None


@contextlib.contextmanager
def progress_bar(doing: str, delay: float = 0.5, unit: str = " rows") -> Iterator[Progress]:
    """A bar that appears on a terminal once the work has taken `delay` seconds."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from tqdm import tqdm

    with tqdm(desc=doing, unit=unit, unit_scale=True, delay=delay, leave=False) as bar:

        def advance(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance
