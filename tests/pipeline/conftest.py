import pytest

import clbridge as cb
from tests.support.models import model


@pytest.fixture(params=["cpu", "opencl"])
def load(request, queue):
    """Opens a model on each kind of provider."""
    return lambda graph, on=queue, **keywords: cb.Session(
        on, model(graph) if isinstance(graph, str) else graph, provider=request.param, **keywords
    )
