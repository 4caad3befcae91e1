"""The `mer-plugin` command's entry point."""

import sys


def main() -> None:
    try:
        from mer_plugin.experiments.run.command import run_command
    except ModuleNotFoundError as error:
        sys.exit(
            f"mer-plugin: {error.name} is missing. The command needs the demo extra: "
            "install as before, with [demo] after the name, path or wheel."
        )
    sys.exit(run_command(sys.argv[1:]))
