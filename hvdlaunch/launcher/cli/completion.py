"""`hvdlaunch completion`"""

import click
from click.shell_completion import get_completion_class


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, /, shell: str) -> None:
    """Print the script that completes commands and options in SHELL.

    Put `eval "$(hvdlaunch completion bash)"` into ~/.bashrc, the like for zsh into ~/.zshrc, or
    `hvdlaunch completion fish | source` into config.fish.
    """
    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(context.find_root().command, {}, "hvdlaunch", "_HVDLAUNCH_COMPLETE").source())
