"""Public signatures and help texts stay short enough to read in a terminal."""

import inspect
import pydoc

import nljax as nl


def test_public_signatures_are_short():
    for module in (nl, nl.dynamic, nl.plot, nl.theory):
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name)):
                assert len(str(inspect.signature(function))) < 960, name


def test_study_help_is_short():
    assert len(pydoc.render_doc(nl.study).splitlines()) <= 50
