import pytest

import clbridge as cb
from tests.support import machine


@pytest.fixture(scope="session")
def resnet18():
    machine.module("huggingface_hub")
    from clbridge.cli import resnet

    try:
        return resnet.load()
    except cb.BridgeError as error:
        machine.need("network", False, str(error))
