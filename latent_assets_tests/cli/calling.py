import json

from typer.testing import CliRunner

from latent_assets.cli.commands import app


def invoke(*arguments):
    return CliRunner().invoke(app, [str(a) for a in arguments], catch_exceptions=False)


def as_json(*arguments, exit_code=0):
    result = invoke(*arguments, "--json")
    assert result.exit_code == exit_code, result.stderr
    return json.loads(result.stdout)
