from unittest.mock import Mock

import pytest

from nljax import progress


@pytest.mark.parametrize("has_ipywidgets", [False, True])
def test_a_notebook_shows_the_bar_only_with_ipywidgets(has_ipywidgets, monkeypatch, recwarn):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setattr(progress, "find_spec", lambda name: has_ipywidgets or None)
    monkeypatch.setattr("threading.Timer", timer_class := Mock())
    with progress.show_progress("runs", 2) as advance:
        advance(1)
    assert timer_class.return_value.start.called == has_ipywidgets
    assert not recwarn.list
