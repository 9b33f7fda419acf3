"""ResNet-18 classifies a photograph, with its convolutions, additions and activations on ukernel.

It downloads 47 MB of weights from the Hugging Face hub, and needs the `examples` extra.
"""

import argparse
import json
import timeit
from pathlib import Path

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import ukernel as uk

MODEL = "timm/resnet18.a1_in1k"
NAMED_CLASSES = "microsoft/resnet-50"  # its configuration names the same ImageNet classes
EPSILON = 1e-5
#: Each residual block's name and stride.
BLOCKS = [
    (f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1)
    for stage in (1, 2, 3, 4)
    for block in (0, 1)
]


@uk.fuse
def add_relu(a, b):
    return uk.relu(a + b)


def conv_in_ukernel(**params):
    """Configures on the first image, so that the row suits the layer's size."""
    kernel = None

    def run(x):
        nonlocal kernel
        kernel = kernel or uk.conv2d.configure(x, **params)
        return kernel.run(x)

    return run


def conv_in_numpy(weights, bias, stride, padding, activation):
    matrix = weights.reshape(len(weights), -1).T

    def run(x):
        patches = np.moveaxis(windows(x, weights.shape[1], stride, padding), 3, 5)
        y = patches.reshape(-1, len(matrix)) @ matrix + bias
        return (np.maximum(y, 0) if activation else y).reshape(*patches.shape[:3], -1)

    return run


def windows(x, size, stride, padding):
    padded = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    return sliding_window_view(padded, (size, size), axis=(1, 2))[:, ::stride, ::stride]


def build(state, conv, add_relu):
    """The network on NHWC images, with each batch norm folded into its convolution."""

    def layer(name, norm, stride=1, activation=None):
        gain = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + EPSILON)
        weights = state[f"{name}.weight"].transpose(0, 2, 3, 1) * gain[:, None, None, None]
        bias = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * gain
        padding = weights.shape[1] // 2
        return conv(
            weights=weights, bias=bias, stride=stride, padding=padding, activation=activation
        )

    stem = layer("conv1", "bn1", 2, "relu")
    blocks = [
        (
            layer(f"{name}.conv1", f"{name}.bn1", stride, "relu"),
            layer(f"{name}.conv2", f"{name}.bn2"),
            layer(f"{name}.downsample.0", f"{name}.downsample.1", stride) if stride > 1 else None,
        )
        for name, stride in BLOCKS
    ]

    def forward(x):
        x = windows(stem(x), 3, 2, 1).max(axis=(4, 5))  # after a ReLU, padding with 0 is harmless
        for first, second, shortcut in blocks:
            x = add_relu(second(first(x)), shortcut(x) if shortcut else x)
        return x.mean(axis=(1, 2)) @ state["fc.weight"].T + state["fc.bias"]

    return forward


def logits_in_torch(state, image):
    """The network as it was trained: NCHW, with nothing folded."""
    import torch
    from torch.nn import functional

    state = {name: torch.tensor(value) for name, value in state.items()}

    def layer(x, name, norm, stride=1):
        weights = state[f"{name}.weight"]
        x = functional.conv2d(x, weights, stride=stride, padding=weights.shape[2] // 2)
        parts = (
            state[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias")
        )
        return functional.batch_norm(x, *parts, eps=EPSILON)

    x = layer(torch.tensor(image).permute(0, 3, 1, 2), "conv1", "bn1", 2).relu()
    x = functional.max_pool2d(x, 3, stride=2, padding=1)
    for name, stride in BLOCKS:
        y = layer(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        if stride > 1:
            x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = (x + layer(y, f"{name}.conv2", f"{name}.bn2")).relu()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"]).numpy()


def configuration(model):
    return json.loads(Path(hf_hub_download(model, "config.json")).read_text())


def model_input(photo):
    recipe = configuration(MODEL)["pretrained_cfg"]
    margin = (1 - recipe["crop_pct"]) / 2
    square = ImageOps.fit(photo.convert("RGB"), recipe["input_size"][1:], bleed=margin)
    return ((np.asarray(square)[None] / 255 - recipe["mean"]) / recipe["std"]).astype(np.float32)


def milliseconds(function):
    return 1e3 * min(timeit.repeat(function, number=1, repeat=5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="an image file; by default, a photograph of a cat")
    parser.add_argument("--check", action="store_true", help="compare the logits with PyTorch's")
    args = parser.parse_args()
    try:
        photo = Image.open(args.photo) if args.photo else Image.fromarray(skimage.data.chelsea())
    except OSError as error:
        parser.error(f"cannot read the photo: {error}")

    image = model_input(ImageOps.exif_transpose(photo))
    state = load_file(hf_hub_download(MODEL, "model.safetensors"))
    in_ukernel = build(state, conv_in_ukernel, add_relu)
    in_numpy = build(state, conv_in_numpy, lambda a, b: np.maximum(a + b, 0))
    logits = in_ukernel(image)
    np.testing.assert_allclose(logits, in_numpy(image), rtol=0, atol=1e-3)

    names, odds = configuration(NAMED_CLASSES)["id2label"], np.exp(logits[0] - logits.max())
    for index in np.argsort(-odds)[:5]:
        print(f"{odds[index] / odds.sum():6.1%}  {names[str(index)]}")
    ours, numpy = milliseconds(lambda: in_ukernel(image)), milliseconds(lambda: in_numpy(image))
    print(f"One image: ukernel {ours:.1f} ms, NumPy {numpy:.1f} ms")

    if args.check:
        expected = logits_in_torch(state, image)
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
        print(f"Largest difference from PyTorch's logits: {np.abs(logits - expected).max():.1e}")


if __name__ == "__main__":
    main()
