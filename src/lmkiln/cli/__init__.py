"""The `lmkiln` command: a thin layer over the Python interface."""

import gc
import io
import os
import sys
import time
from contextlib import suppress

STARTED = time.monotonic()  # a time budget covers the imports too


def launch() -> None:
    """The program's entry point. Importing torch makes many objects, and collections would keep visiting them."""
    gc.set_threshold(200_000)
    try:
        main()
    finally:
        gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    """Results go to stdout and notices to stderr. A user's mistake exits with 2 and one message."""
    from cyclopts import CycloptsError, UnusedCliTokensError

    from lmkiln.cli.app import app
    from lmkiln.system.progress import notices

    # A pipe carries UTF-8 whatever the locale; a terminal shows what it can.
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        with suppress(AttributeError, io.UnsupportedOperation):
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="replace")  # type: ignore[union-attr]
    try:
        with notices(os.environ.get("RANK", "0") == "0", insist=True):
            app(arguments, exit_on_error=False, print_error=False, result_action="return_none")
        sys.stdout.flush()
    except KeyboardInterrupt as interruption:
        _leave(130, str(interruption) or "Interrupted.")
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except UnusedCliTokensError as error:
        _leave(2, f"Error: {error} Put quotes around a text or a path that has spaces.")
    except CycloptsError as error:
        _leave(2, f"Error: {error}")
    except OSError as error:
        _leave(2, f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
    except ValueError as error:
        from lmkiln.errors import UserError

        if not isinstance(error, UserError):
            raise
        _leave(2, f"Error: {error}")


def _leave(status: int, message: str) -> None:
    print(message, file=sys.stderr)
    sys.exit(status)
