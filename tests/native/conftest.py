import itertools

import onnx
import pytest

from tests.support import c_host
from tests.support.models import model


@pytest.fixture
def compiled(command, tmp_path):
    """Runs compile on a model, which may be text or a path. Gives ``DIR/NAME``."""
    c_host.tool("cc")
    numbers = itertools.count()

    def compiled(network, *flags, name="net", refused=None):
        folder = tmp_path / str(next(numbers))
        if not hasattr(network, "exists"):
            proto = model(network) if isinstance(network, str) else network
            onnx.save(proto, network := tmp_path / "m.onnx")
        words = [w for flag in flags for w in (flag.split() if isinstance(flag, str) else [flag])]
        status, _, err = command("compile", network, "-o", folder / name, *words)
        if refused:
            assert (status, folder.exists()) == (1, False)
            assert refused in err
        else:
            assert status == 0, err
        return folder / name

    return compiled
