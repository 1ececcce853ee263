"""The `tercet` command: `tercet NAME ...` is `python -m recipes.NAME ...`."""

from collections.abc import Sequence
from typing import NoReturn

from recipes._cli.process import run_command
from recipes._recipe import find_command, list_command_names


def dispatch(argv: Sequence[str]) -> int:
    """Runs the command that `argv[0]` names, or lists the commands. Returns the exit code."""
    if argv and argv[0] not in ("-h", "--help"):
        return int(find_command(argv[0]).main(argv[1:]))
    modules = {name: find_command(name) for name in list_command_names()}
    print("usage: tercet COMMAND [flags]    (tercet COMMAND --help lists the flags)")
    for title, is_training in (
        ("Train (without flags, on a built-in sample)", True),
        ("Check data and use models", False),
    ):
        print(f"\n{title}:")
        for name, module in modules.items():
            if hasattr(module, "RECIPE") == is_training:
                print(f"  {name:<10}{module.__doc__}")
    return 0


def main() -> NoReturn:
    run_command(dispatch)


if __name__ == "__main__":
    main()
