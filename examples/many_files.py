"""Classify many photos on every GPU of a Ray cluster, with a queue and a Session in each actor.

python -m examples.many_files model.onnx photos/*.jpg

With no cluster, Ray starts one on this machine. Every node needs clbridge, and the photos at the
same paths. The model is sent along. Put your own model's spec in Classifier.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import ray
from PIL import Image, ImageOps
from ray.util import ActorPool

import clbridge as cb

CHUNK = 8  # Enough files for a stream to overlap them.


@ray.remote
class Classifier:
    def __init__(self, model: bytes) -> None:
        import onnxruntime

        # Ray hides the other NVIDIA GPUs from an actor. For other makers, pass a device's index.
        self.queue = cb.default_queue()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Ray has given this actor one core.
        self.session = cb.Session(self.queue, model, options=options)
        spec = cb.PreprocessSpec.from_model(self.session, channels="bgr", scale=1)  # SqueezeNet's.
        self.preprocess = cb.Preprocessor(self.queue, spec)

    def classify(self, paths: list[str]) -> list[dict]:
        records = [{"source": path} for path in paths]

        def frames() -> Iterator[cb.Tensor]:
            for record in records:
                try:
                    rgb = np.array(
                        ImageOps.exif_transpose(Image.open(record["source"])).convert("RGB")
                    )
                except (OSError, ValueError, Image.DecompressionBombError) as error:
                    record["error"] = str(error)
                    continue
                fmt = cb.FrameFormat("rgb", rgb.shape[1], rgb.shape[0])
                yield self.preprocess(cb.from_dlpack(self.queue, rgb), fmt)

        readable = (record for record in records if "error" not in record)
        for outputs in self.session.stream(frames(), copy=False):
            (scores,) = outputs.values()
            _, best = cb.topk(scores.reshape(-1), 1)
            next(readable)["index"] = best.get().item()
        return records


def main(model: str, *paths: str) -> int:
    if not ray.is_initialized():
        ray.init(include_dashboard=False, log_to_driver=False)
    resources, weights = ray.cluster_resources(), ray.put(Path(model).read_bytes())
    chunks = [list(paths[i : i + CHUNK]) for i in range(0, len(paths), CHUNK)]
    count = min(int(resources.get("GPU") or resources["CPU"]), len(chunks))
    actor = Classifier.options(num_cpus=1, num_gpus=int("GPU" in resources))
    pool, failed = ActorPool([actor.remote(weights) for _ in range(count)]), False
    for records in pool.map(lambda worker, chunk: worker.classify.remote(chunk), chunks):
        for record in records:
            print(json.dumps(record))
            failed |= "error" in record
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
