"""A Python backend that stands in for TensorRT's: it joins the requests, and runs the bundle's model.onnx once.

That backend cannot hand state back to Triton, so this keeps each sequence's, starting from what Triton feeds.
"""

import json
import time
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as utils


class TritonPythonModel:
    def initialize(self, arguments):
        self.config, self.states = json.loads(arguments["model_config"]), {}
        self.session = onnxruntime.InferenceSession(Path(arguments["model_repository"], "1/bundle/model.onnx"))

    def execute(self, requests):
        feeds = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        feeds[0].update(self.states.get(requests[0].correlation_id(), {}))
        values = self.session.run(None, {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
        results = dict(zip((output.name for output in self.session.get_outputs()), values, strict=True))
        states = self.config.get("sequence_batching", {}).get("state", [])
        self.states[requests[0].correlation_id()] = {s["input_name"]: results[s["output_name"]] for s in states}
        time.sleep(0.1 * bool(self.config["max_batch_size"]))  # Meanwhile the next requests queue up.
        ends = np.cumsum([len(next(iter(feed.values()))) for feed in feeds])[:-1]
        parts = {output["name"]: np.split(results[output["name"]], ends) for output in self.config["output"]}
        return [
            utils.InferenceResponse([utils.Tensor(name, arrays[index]) for name, arrays in parts.items()])
            for index in range(len(requests))
        ]
