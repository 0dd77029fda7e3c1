from functools import cache

import pytest


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives the folder and transformers' model for a name. Each is built once, so copy it before changing it."""
    from tests.towers.oracle import FAMILIES, with_towers

    @cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, with_towers(folder, *FAMILIES[name])

    return build
