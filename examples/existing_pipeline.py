"""Put a model between two kernels of your own. The three numbered lines are all that it takes.

    python examples/existing_pipeline.py

A kernel draws a disc, a convolution finds its edge, and a second kernel counts the edge's pixels.
"""

import warnings

import numpy as np
import onnx.parser
import pyopencl as cl

import clbridge as cb  # 1

SIZE = 256

KERNELS = """
kernel void draw(global float *image, float radius)
{
    const int x = get_global_id(0), y = get_global_id(1), size = get_global_size(0);
    const float dx = x - size / 2, dy = y - size / 2;
    image[y * size + x] = dx * dx + dy * dy <= radius * radius;
}

kernel void count(global const float *edges, global int *total)
{
    if (edges[get_global_id(0)] > 0.5f)
        atomic_inc(total);
}
"""

# Usually a path, such as "model.onnx".
MODEL = onnx.parser.parse_model("""
<ir_version: 8, opset_import: ["": 17]>
edge_finder (float[1, 1, 256, 256] image) => (float[1, 1, 256, 256] edges)
<float[1, 1, 3, 3] laplacian = {0, -1, 0, -1, 4, -1, 0, -1, 0}>
{
    edges = Conv <pads = [1, 1, 1, 1]> (image, laplacian)
}
""")


def main() -> None:
    queue = cb.default_queue()  # Stands in for the queue that you already have.
    program = cl.Program(queue.context, KERNELS).build()
    draw, count = program.draw, program.count
    image = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, SIZE * SIZE * 4)
    edges = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, SIZE * SIZE * 4)
    total = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4)

    session = cb.Session(queue, MODEL)  # 2

    for radius in (20, 50, 100):
        result = np.zeros(1, np.int32)
        cl.enqueue_copy(queue, total, result)

        draw(queue, (SIZE, SIZE), None, image, np.float32(radius))
        session.run(image, out=edges)  # 3
        count(queue, (SIZE * SIZE,), None, edges, total)

        cl.enqueue_copy(queue, result, total)
        print(f"radius {radius}: {result[0]} edge pixels")

    for transfer in session.transfers:
        print(f"{transfer.name}: {transfer.route}, {transfer.copied_bytes} bytes copied")


if __name__ == "__main__":
    warnings.simplefilter("ignore", cl.CompilerWarning)  # Intel's compiler logs its progress.
    main()
