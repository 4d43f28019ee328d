"""The command line: the only part that prints or exits."""

import errno
import importlib
import io
import os
import pkgutil
import sys
from typing import Any, NoReturn

import click

from cudnn_compile.cli import commands, reports
from cudnn_compile.diagnostics import Error
from cudnn_compile.version import __version__


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__) if module.name[0] != "_")

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        command.name = cmd_name
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(130)
        except BrokenPipeError:
            # Python would complain when it flushes the closed pipe on the way out.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")  # a name may not exist in the terminal's encoding
        try:
            return super().main(*args, **kwargs)
        except Error as error:
            _fail(reports.failure(error), error.exit_status)
        except ImportError as error:
            _fail(f"installation: {error}; `cudnn-compile doctor` says what is missing", 2)
        except MemoryError as error:
            _fail(reports.out_of_memory(error), 2)
        except OSError as error:
            _fail(reports.out_of_memory(error) if error.errno == errno.ENOMEM else f"error: {error}", 2)
        except Exception as error:
            if os.environ.get("CUDNN_COMPILE_TRACEBACK"):
                raise
            _fail(f"internal error: {error!r}\nPlease report it; CUDNN_COMPILE_TRACEBACK=1 shows where it arose.", 2)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(status)


@click.group(cls=_Commands, name="cudnn-compile", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="cudnn-compile")
def main() -> None:
    """Compile GPU graphs written in YAML or JSON to tuned, verified execution plans.

    Exit status: 0 fine, 1 a graph or plan is at fault, 2 the call or the installation is.
    """
