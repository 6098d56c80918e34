"""`nljax study`."""

import functools
import logging
import warnings
from collections.abc import Generator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

import nljax as nl
from nljax.cli.output import OutputDirectory, Overwrite, print_text, report_errors

_CONNECT_TIMEOUT_SECONDS = 10


def run_study(
    file: Annotated[
        Path | None, typer.Argument(help="A TOML file. Without it, the paper's experiments.")
    ] = None,
    *,
    out: OutputDirectory,
    runs: Annotated[
        float | None, typer.Option(help="Runs per point; overrides the file.", metavar="N")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(help="The Dask scheduler to run on.", metavar="ADDRESS")
    ] = None,
    checkpoints: Annotated[
        Path | None, typer.Option(help="Checkpoint directory; by default --out.", metavar="DIR")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure how an estimator's error falls with the sample size.

    Repeat the command to resume an interrupted study, or to extend it with more runs.
    """
    # Importing xarray and Matplotlib at module level would slow every --help.
    from nljax.cli.study_directory import StudyFiles, find_study_files
    from nljax.cli.study_report import print_errors, render_file
    from nljax.cli.study_settings import STUDY_NAMES, build_paper_studies, read_studies
    from nljax.studies.experiment import Experiment

    def locate_checkpoint(name: str) -> Path:
        return (checkpoints or out) / f"{name}.checkpoint"

    if scheduler:  # Leave this machine's GPU free for a worker.
        jax.config.update("jax_platforms", "cpu")
    with report_errors():
        studies = read_studies(file) if file else build_paper_studies()
        outputs, stale_paths = {}, []
        for name, arguments in studies.items():
            if runs is not None:
                arguments["runs"] = runs
            experiment = Experiment.from_arguments(**arguments)
            outputs[name] = StudyFiles(out / name, locate_checkpoint(name), experiment, overwrite)
        new_studies = [files for files in outputs.values() if not files.check_resumable()]
        for name in STUDY_NAMES:
            if name not in studies:
                stale_paths += find_study_files(out / name, locate_checkpoint(name))
        if stale_paths and new_studies and not overwrite:
            raise ValueError(
                f"{stale_paths[0]} is from another study; change --out, or add --overwrite."
            )
        if overwrite:
            stale_paths += [path for files in new_studies for path in files.find_stale_files()]
        with _connect_cluster(scheduler) as executor:
            for files in new_studies:
                files.checkpoint.unlink(missing_ok=True)
            for path in stale_paths if overwrite else []:
                path.unlink()
            for name, arguments in studies.items():
                files = outputs[name]
                with warnings.catch_warnings(
                    record=True, action="always", category=UserWarning
                ) as caught:
                    result = nl.study(**arguments, checkpoint=files.checkpoint, executor=executor)
                files.write_outdated(functools.partial(render_file, result))
                for warning in caught:
                    print_text(f"Warning: {warning.message}", err=True)
                print_errors(result, name)
        print_text(f"{out} holds {', '.join(studies)}, each as netCDF, CSV and PNG.")


@contextmanager
def _connect_cluster(address: str | None) -> Generator[Any]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client, KilledWorker
        from distributed.client import ClosedClientError
    except ModuleNotFoundError:
        raise ValueError("--scheduler needs Dask; install nljax[cluster].") from None
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # It logs tracebacks.
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"No Dask scheduler answers at {address!r} ({error}); give the address that "
            "`dask scheduler` prints, like tcp://HOST:8786."
        ) from None
    with client:
        if not client.nthreads():
            print_text(f"Waiting for a worker to join {address}.", err=True)
        try:
            yield client
        except (CancelledError, ClosedClientError, KilledWorker) as error:
            cause = (
                "Workers keep crashing" if isinstance(error, KilledWorker) else "Work has stopped"
            )
            raise ValueError(
                f"{cause} on the cluster at {address}. Finished runs are saved; see the cluster's "
                "logs, restart it, and repeat this command."
            ) from None
