from collections import Counter

import pytest

from tests.gpu import DEVICES
from tests.replay.stand_in import install


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """Real graphs on a GPU, and their stand-in on the CPU."""
    if request.param == "cpu":
        install(monkeypatch, Counter())
    return request.param
