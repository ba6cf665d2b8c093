"""Check that a bundle's kept plugins are registered. A bundle never names code to load: the user does."""

from typing import Sequence

from migrate.bundle.report import Report
from migrate.errors import ConversionError, InputError
from migrate.runtime.backends.installed import backend
from migrate.system.processes import isolated


def require_registered(names: Sequence[str], libraries: Sequence[str]) -> None:
    """Load the libraries into this process, and require that TensorRT then knows each plugin."""
    found = backend(libraries)
    if names and found.target.is_rtx:
        raise ConversionError(f"{found.library} has no plugins, such as {names[0]}.", "Install the `tensorrt` package.")
    missing = [name for name in names if name not in found.plugin_names()]
    if missing:
        raise InputError(
            f"the model needs the plugin {', '.join(missing)}, which {found.library} does not have.",
            f"No such name is registered by {', '.join(libraries)}." if libraries else "",
            'Name the library that registers it with --plugin LIBRARY.so, or in Python with plugins=["LIBRARY.so"].',
        )


def check_plugins(report: Report, libraries: Sequence[str]) -> None:
    """Run `require_registered` in a process of its own, since a library may crash as it loads."""
    if report.plugins:
        isolated("loading the plugins", require_registered, report.plugins, libraries)
