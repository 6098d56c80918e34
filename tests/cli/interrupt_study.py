"""Run `nljax` three times, interrupting a checkpoint save by a full disk, SIGINT and SIGKILL."""

import itertools
import os
import resource
import signal
import sys
from unittest import mock

from typer.testing import CliRunner

from nljax.cli import app
from nljax.montecarlo import checkpoint
from nljax.montecarlo.summary import Summary
from nljax.studies import experiment


def run_with_fault(inject_fault, pack_summary=Summary.to_bytes):
    """Call `inject_fault` while the fifth summary is being saved."""
    row_indices = itertools.count()

    def pack_with_fault(summary):
        if next(row_indices) == 4:
            inject_fault()
        return pack_summary(summary)

    with mock.patch.object(Summary, pack_summary.__name__, pack_with_fault):
        result = CliRunner().invoke(app, sys.argv[1:])
    print(result.exit_code, result.output.strip(), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    experiment.MAX_CHUNKS, checkpoint.SAVE_SECONDS = 1, 0
    size_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    run_with_fault(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, size_limits[1])))
    resource.setrlimit(resource.RLIMIT_FSIZE, size_limits)
    run_with_fault(lambda: signal.raise_signal(signal.SIGINT))
    run_with_fault(lambda: os.kill(os.getpid(), signal.SIGKILL))
