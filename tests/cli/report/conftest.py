import pytest

from tests.cli.report.browser import PROGRAM, chromium


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if PROGRAM is None:
        pytest.skip("needs Chromium on the PATH, such as Debian's package chromium")
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser
