"""The entry point: picks the command, and turns every expected failure into one line."""

import errno
import logging
import os
import signal
import sys
from collections.abc import Sequence

from erdfr_jax.cli.arguments import parse_arguments
from erdfr_jax.errors import Interrupted, UserError, one_line, printable

OUT_OF_MEMORY = (
    "Out of memory. What was saved is intact. Lower --base.batch_size, --generator.batch_size or "
    "--generator.pool_size, or use more devices."
)


def explain(error: Exception) -> str | None:
    """The line for a failure that is the input's or the machine's, and not a bug of ours."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError):
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = " Free some disk space and run it again; what was saved is intact." if full else ""
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror or one_line(error)}.{cure}"
    exhausted = any(words in str(error) for words in ("RESOURCE_EXHAUSTED", "Out of memory"))
    return OUT_OF_MEMORY if exhausted or isinstance(error, MemoryError) else None


def interrupt(number: int, _: object) -> None:
    raise Interrupted(number, "Stopped. Run the same command to go on.")


def show_messages() -> None:
    log = logging.getLogger("erdfr_jax")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    # A name that the terminal cannot encode must not end the command.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def main(argv: Sequence[str] | None = None) -> int:
    show_messages()
    before = [(n, signal.signal(n, interrupt)) for n in (signal.SIGINT, signal.SIGTERM)]
    try:
        command = parse_arguments(sys.argv[1:] if argv is None else argv)
        status = command()
        sys.stdout.flush()
        return status or 0
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal_number
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        print(f"error: {printable(message)}", file=sys.stderr)
        return 1
    finally:
        for number, handler in before:
            signal.signal(number, handler)
