"""`hvdlaunch schema`"""

import json

import click

from hvdlaunch.launcher.spec.schema import schema


@click.command("schema")
def command() -> None:
    """Print the spec's JSON Schema, with which an editor can complete and check hvdlaunch.yaml."""
    click.echo(json.dumps(schema(), indent=1))
