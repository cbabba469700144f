"""The exceptions for invalid input, which the commands report without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

# The packages of the `cli` extra, by the name of their top-level module.
EXTRA_PACKAGES = {"matplotlib": "matplotlib", "pandas": "pandas", "PIL": "pillow", "pyarrow": "pyarrow", "timm": "timm"}


class InputError(Exception):
    """A file or an option is invalid. The message names it."""


class UsageError(InputError):
    """The options contradict each other. The exit status is 2, as for argparse's errors."""


@contextmanager
def wrap_read_errors(source: object, expected_format: str) -> Iterator[None]:
    """Convert any exception to an `InputError` that names `source`. Decoders raise many types on corrupt input."""
    try:
        yield
    except (InputError, ModuleNotFoundError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(f"{source} cannot be read as {expected_format}: {reason}") from error


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit with one line and no traceback on invalid input, a failed file operation, a missing extra or Ctrl-C."""
    try:
        yield
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if (package := EXTRA_PACKAGES.get(str(error.name).partition(".")[0])) is None:
            raise
        sys.exit(f'error: this command needs {package}; install the cli extra: pip install "fastloss[cli]"')
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
