"""Write pre-processing to an ONNX file, either alone or joined to the front of a model."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import clbridge as cb
from clbridge.cli import outputs, report, spec_flags
from clbridge.files import replacing
from clbridge.model.source import read_proto
from clbridge.preprocess.model_inputs import declared_input


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("output", type=Path, metavar="OUTPUT", help="the .onnx file to write")
    add("--model", type=Path, metavar="FILE", help="the model that the pre-processing feeds")
    add("--input", metavar="NAME", help="the input to feed, if the model has several")
    add(
        "--split", action="store_true",
        help="write only the cast and the normalisation, and leave resizing to clbridge's kernel",
    )  # fmt: skip
    add("--force", action="store_true", help="replace OUTPUT if it exists")
    spec_flags.add_frame_flags(parser)
    spec_flags.add_spec_flags(parser)


def main(options: argparse.Namespace) -> int:
    import onnx

    output = options.output
    if output.exists():
        outputs.check_unread(output, outputs.files_read(options.model, options.config))
        if not options.force or output.is_dir():
            raise ValueError(
                f"{output} exists. Choose another OUTPUT, or pass --force to replace a file."
            )
    outputs.check_writable(output.parent)
    if options.split and spec_flags.describes_a_frame(options):
        raise ValueError(
            "With --split, the file does not depend on the frame, because clbridge's kernel reads "
            "that. Leave out --format, --frame-size and the other flags that describe it."
        )

    model = read_proto(options.model) if options.model else None
    wanted = declared_input(model, options.input) if model else None
    spec = spec_flags.spec_from(options, wanted)
    result: Any
    if options.split:
        spec, result = spec.split(model, input=options.input)
    else:
        result = cb.to_onnx(spec, spec_flags.format_from(options), model, input=options.input)
    try:
        content = result.SerializeToString()
    except Exception as error:  # The exception's class depends on protobuf's back end.
        raise ValueError(
            f"The model is too large for one file ({error}). Call clbridge.to_onnx in Python, and "
            "save its result with onnx.save(..., save_as_external_data=True)."
        ) from error
    with replacing(output, options.force) as temporary:
        temporary.write_bytes(content)

    weights = {tensor.name for tensor in result.graph.initializer}
    print(report.plain(f"Wrote {output}"))
    for kind, values in (("input ", result.graph.input), ("output", result.graph.output)):
        for value in (value for value in values if value.name not in weights):
            print(report.plain(f"  {kind} {onnx.helper.printable_value_info(value)[1:]}"))
    print(f"{'Feed it from a Preprocessor with' if options.split else 'It applies'} {spec!r}")
    return 0
