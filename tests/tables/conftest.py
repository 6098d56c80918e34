"""Shared fits. nljax is imported late, after jaxtyping has installed its import hook."""

import pytest


@pytest.fixture(scope="session")
def transit_fit():
    import nljax as nl
    from tests.tables.samples import INCIDENTS, PATROLS, TRANSIT_OPTIONS

    return nl.fit(PATROLS, incidents=INCIDENTS, full_coverage=56, drift=False, **TRANSIT_OPTIONS)


@pytest.fixture(scope="session")
def survey_fit():
    import nljax as nl
    from tests.tables.samples import SURVEY, SURVEY_OPTIONS

    return nl.fit(SURVEY, **SURVEY_OPTIONS)


@pytest.fixture(scope="session")
def surge_case():
    import nljax as nl
    from tests.tables.samples import build_world_log

    world, table, payoffs = build_world_log("prevent_surge")
    return world, nl.fit(table), payoffs
