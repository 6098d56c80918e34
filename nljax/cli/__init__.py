"""The `nljax` command. It parses arguments, calls the library and prints results."""

import typer

from nljax.cli import defend, design, dynamic, fit, study
from nljax.cli.output import install_encoding_fallback

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.callback(help="Learn how an adversary chooses.")(install_encoding_fallback)
app.command("study")(study.run_study)
app.command("design")(design.run_design)
app.command("fit")(fit.run_fit)
app.command("defend")(defend.run_defend)
app.command("dynamic")(dynamic.run_dynamic)
