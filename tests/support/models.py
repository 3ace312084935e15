"""Small models, in ONNX's text format."""

import onnx.parser
import onnxruntime as ort


def model(graph, opset=21, ir=10):
    return onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}]> g {graph}')


def unary(operator, tensor="float[N]"):
    return model(f"({tensor} x) => ({tensor} y) {{ y = {operator}(x) }}")


#: ONNX Runtime logs a warning when it loads this.
UNUSED_WEIGHT = "(float[1] x) => (float[1] y) <float[1] spare = {0}> { y = Neg(x) }"
NONZERO = "(float[3] x) => (int64[1, K] y) { y = NonZero(x) }"


def plain_run(source, inputs):
    """What ONNX Runtime gives without clbridge."""
    source = source.SerializeToString() if hasattr(source, "graph") else source
    session = ort.InferenceSession(source, providers=["CPUExecutionProvider"])
    return dict(
        zip((o.name for o in session.get_outputs()), session.run(None, inputs), strict=True)
    )
