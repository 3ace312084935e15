import pytest

import clbridge as cb
from clbridge.cli import main
from tests.support import machine


@pytest.fixture
def command(capsys):
    """Runs the command line on the default device. Gives (status, stdout, stderr)."""
    machine.need("device", machine.DEVICES, "no OpenCL device")

    def command(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return command


@pytest.fixture(scope="session")
def resnet18():
    machine.module("huggingface_hub")
    from clbridge.cli import resnet

    try:
        return resnet.load()
    except cb.BridgeError as error:
        machine.need("network", False, str(error))
