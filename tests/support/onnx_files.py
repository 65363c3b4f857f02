"""Small ONNX files, from the format's text syntax."""

import numpy as np
import onnx
from onnx import numpy_helper, parser


def onnx_model(signature, body, **initializers):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> graph {signature} {{ {body} }}')
    for name, values in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    return model


def linear(*weights):
    """One float matrix in, and its product with the weights out, as "score"."""
    signature = f"(float[N, {len(weights)}] x) => (float[N] score)"
    return onnx_model(signature, "score = MatMul(x, w)", w=np.array(weights, np.float32))


def save(project, model, name="m.onnx", **options):
    onnx.save(model, project.settings.root / name, **options)
