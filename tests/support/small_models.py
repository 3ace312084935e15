"""Models for each task that are small enough for any driver."""

_CELLS = ", ".join(f"{x}, {y}, {x + 6}, {y + 5}" for y in range(0, 16, 4) for x in range(0, 16, 4))
#: Each of 16 cells gives a box, whose three scores are the cell's mean colour.
DETECTOR = """(float[1, 3, 16, 16] x) => (float[1, 16, 4] boxes, float[1, 16, 3] scores)
    <int64[3] rows = {1, 3, 16}, float[1, 16, 4] cells = {CELLS}> {
    means = AveragePool<kernel_shape = [4, 4], strides = [4, 4]>(x)
    flat = Reshape(means, rows)  scores = Transpose<perm = [0, 2, 1]>(flat)
    boxes = Identity(cells) }""".replace("CELLS", _CELLS)
CLASSIFIER = """(float[1, 3, 8, 8] x) => (float[1, 12] y) <float gain = {9}> {
    means = AveragePool<kernel_shape = [4, 4], strides = [4, 4]>(x)
    flat = Flatten(means)  y = Mul(flat, gain) }"""


def copier(shape="1, 3, H, W", dtype="float"):
    return f"({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}"


def enlarger(channels=3, batch=1):
    """It trims a pixel from each side, and doubles the rest."""
    return f"""(float[{batch}, {channels}, H, W] x) => (float[{batch}, {channels}, A, B] y)
        <float[4] scales = {{1, 1, 2, 2}}> {{
        blurred = AveragePool<kernel_shape = [3, 3]>(x)  y = Resize(blurred, , scales) }}"""
