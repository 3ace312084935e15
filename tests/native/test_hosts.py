"""Programs with no Python in them: plug-ins under the sanitizers and Wine, and the examples."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import clbridge as cb
from clbridge.opencl import drivers
from tests.support import frames, machine, small_models
from tests.support.c_host import STRICT, cache_folder, run, tool
from tests.support.media import write_video
from tests.support.memory import buffer_of
from tests.support.models import model

pytestmark = [pytest.mark.native, pytest.mark.sweep]
HERE, GREY = Path(__file__).parent, "1, 1, 16, 16"
INVERTER = f"(float[{GREY}] x) => (float[{GREY}] y) <float one = {{1}}> {{ y = Sub(one, x) }}"
#: The drivers do not free all that they hold. watch.h counts the references that are ours.
DRIVERS = "libpocl", "libLLVM", "libclang", "libintelocl", "libcommon_clang", "libOpenCL", "libtbb"


@pytest.fixture
def variables(context, tmp_path):
    """Those with which a C program's first platform is the context's."""
    found = os.environ | {"CACHE": str(cache_folder())}
    found["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{found['PATH']}"
    if context.devices[0].platform not in drivers.system_platforms():
        (tmp_path / "intel.icd").write_text(str(drivers.embedded_library()))
        found["OCL_ICD_VENDORS"] = str(tmp_path)
    return found


@pytest.fixture
def plugins(compiled, tmp_path):
    """Builds the host and two plug-ins, whose models have the same name."""

    def plugins(compiler, flags, libraries, suffixes):
        built, flags = [tmp_path / f"host{suffixes[0]}"], ("-std=c99", *STRICT, *flags)
        run(compiler, *flags, HERE / "host.c", "-o", built[0], "-pthread", *libraries)
        for network, sign, bias in ((small_models.copier(GREY), 1, 0), (INVERTER, -1, 255)):
            target = compiled(network, "--task image --tile --border 0 --format gray")
            runtime, own = target.with_name("clbridge"), (*flags, "-fPIC", f"-I{target.parent}")
            run(
                compiler,
                *own,
                "-include",
                HERE / "watch.h",
                "-c",
                f"{runtime}.c",
                "-o",
                f"{runtime}.o",
            )
            macros = f"-DSIGN={sign}", f"-DBIAS={bias}", f'-DWEIGHTS="{target}.weights"'
            built.append(tmp_path / f"plugin{bias}{suffixes[1]}")
            sources = HERE / "plugin.c", f"{target}.c", f"{runtime}.o"
            run(compiler, *own, *macros, "-shared", *sources, "-o", built[-1], *libraries)
        return built

    return plugins


def test_plugins_under_the_sanitizers(plugins, variables, tmp_path):
    flags = "-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
    host, *both = plugins(tool("cc"), flags, ("-lOpenCL", "-ldl"), ("", ".so"))
    (known := tmp_path / "leaks").write_text("".join(f"leak:{name}\n" for name in DRIVERS))
    # LLVM gives threads a signal stack of its own, which the sanitizer must not try to free.
    variables |= {"LSAN_OPTIONS": f"suppressions={known}", "ASAN_OPTIONS": "use_sigaltstack=0"}
    counts = run(host, cache_folder(), 40, 1, *both, env=variables, timeout=600).split()
    assert counts[:2] == ["0", "0"] and int(counts[2]) > 10


@pytest.mark.mingw
def test_plugins_as_dlls_under_wine(plugins, tmp_path):
    home = os.environ.get("CLBRIDGE_TEST_WINDOWS")
    machine.need("mingw", home, "CLBRIDGE_TEST_WINDOWS does not name the folder of .ci/windows")
    (loader,) = Path(home).glob("*/Library/bin/OpenCL.dll")
    shutil.copy(loader, tmp_path)  # Or Wine would take its own.
    (tmp_path / "CL").symlink_to("/usr/include/CL")
    flags = "-O2", "-isystem", tmp_path
    host, *both = plugins(
        tool("x86_64-w64-mingw32-gcc"), flags, (loader, "-static"), (".exe", ".dll")
    )
    (cache := tmp_path / "programs").mkdir()
    words = f"Z:{cache}", 20, 0, *(f"Z:{path}" for path in both)
    printed = run(machine.ROOT / ".ci" / "windows", "program", home, host, *words, timeout=900)
    assert printed.split() == ["0"] * 4 and any(cache.iterdir())


def detections(printed):
    found = re.findall(
        r"frame (\d+): class (\d+), score (\S+), box (\S+) (\S+) (\S+) (\S+)", printed
    )
    return np.array(found, float).reshape(-1, 7)


def rows_of(number, found):
    (x,) = found.get()
    return np.column_stack(
        [np.full(len(x["xyxy"]), number), x["class_id"], x["confidence"], x["xyxy"]]
    )


@pytest.mark.filterwarnings("ignore:The queue is on")
def test_the_examples(queue, variables, tmp_path):
    root = os.environ.get("CLBRIDGE_TEST_ONNXRUNTIME")
    machine.need("c-examples", root, "CLBRIDGE_TEST_ONNXRUNTIME does not name ONNX Runtime's C API")
    onnx.save(model(small_models.DETECTOR), path := tmp_path / "my model.onnx")
    settings = (
        f"-DMODEL={path}",
        f"-DORT_ROOT={root}",
        "-DFLAGS=--head boxes --no-normalized --limit 2",
    )
    build, flags = tmp_path / "build", "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"
    run(
        tool("cmake"),
        "-S",
        machine.ROOT / "examples" / "c",
        "-B",
        build,
        flags,
        *settings,
        env=variables,
    )
    run("cmake", "--build", build, env=variables)

    session, spec = cb.Session(queue, path, provider="cpu"), cb.PreprocessSpec(16, 16)
    pipeline = cb.Pipeline(session, spec, task="detect", head="boxes", normalized=False, limit=2)
    pictures, expected = np.zeros((3, 48, 64, 3), np.uint8), []
    fmt = cb.FrameFormat("nv12", 64, 48, matrix="bt601", range="limited")
    for n, picture in enumerate(pictures):
        picture[12:24, 16 * n : 16 * n + 16, n] = 200
        content = frames.tight("nv12", frames.encoded(picture, name="nv12"))
        expected.append(rows_of(n, pipeline(buffer_of(queue, content), fmt)))
    write_video(tmp_path / "a.mp4", list(pictures), "libx264")
    found = detections(run(build / "video", tmp_path / "a.mp4", env=variables))
    assert len(found) == 3
    assert_allclose(found, np.concatenate(expected), atol=0.05)

    content.tofile(raw := tmp_path / "a.nv12")
    found = detections(run(build / "stages", path, raw, 64, 48, env=variables))
    assert_allclose(found[:, 1:], expected[-1][:, 1:], atol=1e-3)


@pytest.mark.costly
def test_the_manuals_program(data, variables, tmp_path):
    tool("cc")
    manual = (machine.ROOT / "docs" / "c.md").read_text("utf-8")
    (tmp_path / "detect.c").write_text(re.findall(r"^```c\n(.*?)^```", manual, re.M | re.S)[0])
    for name in ("yolox_nano.onnx", "coco_labels.txt"):
        (tmp_path / name).symlink_to(data / "models" / name)
    photo = data / "photos" / "chelsea.png"
    script = "\n".join(re.findall(r"^```sh\n(.*?)^```", manual, re.M | re.S)[:2])
    script = script.replace("photo.jpg", shlex.quote(str(photo)))
    script = script.replace("cc -O2", f"cc -O2 -std=c99 {' '.join(STRICT)}")
    (tmp_path / "cache").symlink_to(cache_folder())
    printed = run("bash", "-ec", script, cwd=tmp_path, env=variables)
    large, small = np.array(re.findall(r"cat \S+ at (\S+) (\S+) (\S+) (\S+)", printed), float)
    assert_allclose(large / 2, small, atol=8)
    assert (tmp_path / "detect").stat().st_size < 600_000
