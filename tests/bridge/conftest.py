import pytest


@pytest.fixture(params=["auto", "mapped", "staged"])
def route(request):
    return request.param
