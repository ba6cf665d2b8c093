"""Runs in the Python that has nvidia-pytriton. It reads a call as JSON, and prints the result as JSON."""

import json
import sys
from pathlib import Path

import numpy as np
import tritonclient.http as http
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup
from tritonclient.utils import np_to_triton_dtype


def swap(repository, backends):
    """Parse each config, and change nothing in it but the backend and the device. Return the originals."""
    configs = {}
    for path in Path(repository).glob("*/config.pbtxt"):
        config = text_format.Parse(path.read_text(), ModelConfig())
        configs[config.name] = json_format.MessageToDict(config, preserving_proto_field_name=True)
        config.platform, config.default_model_filename = "", ""
        config.backend = backends.get(config.name, "python")
        config.instance_group[0].kind = ModelInstanceGroup.KIND_CPU
        config.instance_group[0].ClearField("profile")
        path.write_text(text_format.MessageToString(config))
    return configs


def infer(url, model, requests, at_once):
    client, started = http.InferenceServerClient(url, concurrency=len(requests) if at_once else 1), []
    for arrays, options in requests:
        inputs = []
        for name, (values, dtype) in arrays.items():
            array = np.array(values, dtype)
            inputs.append(
                http.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            )
        started.append((client.async_infer if at_once else client.infer)(model, inputs, **options))
    results = [request.get_result() for request in started] if at_once else started
    outputs = [{y["name"]: r.as_numpy(y["name"]).tolist() for y in r.get_response()["outputs"]} for r in results]
    (statistics,) = client.get_inference_statistics(model)["model_stats"]
    return outputs, statistics["execution_count"]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
