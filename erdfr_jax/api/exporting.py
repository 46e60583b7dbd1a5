"""Writes a model for serving outside JAX: its weights in PyTorch naming, or a whole graph."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax import Array
from safetensors.numpy import save

from erdfr_jax.atomic import atomically
from erdfr_jax.errors import UserError
from erdfr_jax.models.torch_names import to_torch
from erdfr_jax.storage.model_folder import DESCRIPTION, WEIGHTS, Model, PathLike


def description(model: Model) -> dict[str, str]:
    classifier = model.state.classifier
    facts = {
        "class_names": model.class_names,
        "backbone": classifier.network.backbone,
        "turns": classifier.network.turns,
        "cosine": classifier.head.cosine,
        "preprocessing": dataclasses.asdict(classifier.network.preprocessing),
    }
    return {name: json.dumps(value) for name, value in facts.items()}


def as_safetensors(model: Model) -> bytes:
    """A linear head comes out as a plain `fc`, so that timm and torchvision load the file."""
    classifier, classes = model.state.classifier, len(model.class_names)
    head = classifier.head
    rows = head.scale * np.asarray(head.normalise(head.rows[:classes]))
    arrays = {"fc.weight": rows, "fc.bias": head.scale * head.bias[:classes]}
    if not head.cosine:
        arrays["fc.bias"] -= rows @ head.centre
    elif head.whitening is not None:
        arrays |= {"whiten.weight": head.whitening.T, "whiten.bias": -head.centre @ head.whitening}
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return save(to_torch(classifier.variables) | arrays, description(model) | {"format": "pt"})


def serving_function(model: Model) -> Callable[[Array], Array]:
    classifier = jax.tree.map(jax.numpy.asarray, model.state.classifier)
    network = dataclasses.replace(classifier.network, precision="float32")

    def probabilities(pixels: Array) -> Array:
        """[batch, size, size, 3] RGB from 0 to 1 -> [batch, classes]."""
        embeddings = classifier.replace(network=network).embed(network.normalise(pixels))
        return jax.nn.softmax(classifier.head.logits(embeddings)[:, : len(model.class_names)])

    return probabilities


def image_shape(model: Model) -> tuple[int, int, int]:
    size = model.state.classifier.network.preprocessing.size
    return size, size, 3


def as_stablehlo(model: Model) -> bytes:
    shape = (*jax.export.symbolic_shape("batch"), *image_shape(model))
    exporter = jax.export.export(jax.jit(serving_function(model)), platforms=("cpu", "cuda", "tpu"))
    return bytes(exporter(jax.ShapeDtypeStruct(shape, np.float32)).serialize())


def as_onnx(model: Model) -> bytes:
    """Converts, and then runs the graph: a converter can change a function without a word."""
    try:
        import jax2onnx
        import onnxruntime
    except ImportError as error:
        raise UserError(
            "ONNX export needs the onnx extra: in the source folder, run pip install '.[onnx]'."
        ) from error
    pixels = np.random.default_rng(0).random((2, *image_shape(model)), np.float32)
    with jax.default_matmul_precision("highest"):
        expected = np.asarray(jax.jit(serving_function(model))(pixels))
    graph = jax2onnx.to_onnx(
        serving_function(model),
        [("batch", *image_shape(model))],
        input_names=["pixels"],
        output_names=["probabilities"],
    )
    for key, value in description(model).items():
        graph.metadata_props.add(key=key, value=value)
    data = graph.SerializeToString()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    if not np.allclose(session.run(None, {"pixels": pixels})[0], expected, rtol=0.01, atol=1e-6):
        raise UserError("The ONNX graph does not match the model. Export .stablehlo instead.")
    return data


WRITERS = {".safetensors": as_safetensors, ".stablehlo": as_stablehlo, ".onnx": as_onnx}


def export(model: Model, file: PathLike, *, overwrite: bool = False) -> None:
    """Writes the form that the file's ending names: .safetensors, .onnx or .stablehlo."""
    target = Path(file).expanduser()
    if target.suffix.lower() not in WRITERS:
        raise UserError(f"{target} must end in one of {', '.join(WRITERS)}.")
    if target.name == WEIGHTS and (target.parent / DESCRIPTION).exists():
        raise UserError(f"{target} is part of a model folder. Choose another output.")
    if target.is_dir() or (target.exists() and not overwrite):
        raise UserError(f"{target} exists. Choose another output, or add --overwrite for a file.")
    data = WRITERS[target.suffix.lower()](model)
    with atomically(target) as draft:
        draft.write_bytes(data)
