import pytest


@pytest.fixture(autouse=True)
def only_traced(no_generated_code):
    """For every test here."""
