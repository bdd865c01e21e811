import pytest

from tests.compatibility import releases


@pytest.fixture(scope="module", params=releases.RELEASES, ids=lambda path: path.name)
def release(request):
    """The folder of each release's fixtures in turn."""
    return request.param
