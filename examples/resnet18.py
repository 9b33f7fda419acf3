"""ResNet-18 classifies a photograph, with every layer on ukernel.

It downloads 47 MB of weights from the Hugging Face hub, and needs the `examples` extra.
"""

import argparse
import json
import timeit
from pathlib import Path

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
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


def forward_pass(state, images):
    """The network, as a function that gives the logits of NHWC images like these."""

    def conv(x, name, norm, stride=1, activation=None):
        """A kernel for input like x, with the batch norm that follows folded in."""
        gain = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + EPSILON)
        weights = state[f"{name}.weight"].transpose(0, 2, 3, 1) * gain[:, None, None, None]
        bias = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * gain
        padding = weights.shape[1] // 2
        return uk.conv2d.configure(
            x, weights=weights, bias=bias, stride=stride, padding=padding, activation=activation
        )

    stem = conv(images, "conv1", "bn1", 2, "relu")
    pool = uk.max_pool2d.configure(stem.output, size=3, stride=2, padding=1)
    blocks, x = [], pool.output
    for name, stride in BLOCKS:
        first = conv(x, f"{name}.conv1", f"{name}.bn1", stride, "relu")
        second = conv(first.output, f"{name}.conv2", f"{name}.bn2")
        shortcut = None
        if stride > 1:
            shortcut = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = second.output
        blocks.append((first, second, shortcut))
    features = uk.TensorInfo((None, x.shape[-1]), "float32")
    classify = uk.dense.configure(features, weights=state["fc.weight"], bias=state["fc.bias"])

    def forward(images):
        x = pool.run(stem.run(images))
        for first, second, shortcut in blocks:
            y = second.run(first.run(x))
            x = uk.relu(y + (shortcut.run(x) if shortcut else x))
        return classify.run(uk.mean(x, axis=(1, 2)))

    return forward


def network_kernel(state, size=224):
    """All of the network as one native plan, for any number of square images."""
    images = uk.TensorInfo((None, size, size, 3), "float32")
    return uk.fuse(forward_pass(state, images)).configure(images)


def build(state, size=224):
    """The function that runs that kernel."""
    return network_kernel(state, size).run


def configuration(model):
    return json.loads(Path(hf_hub_download(model, "config.json")).read_bytes())


def model_input(photo):
    recipe = configuration(MODEL)["pretrained_cfg"]
    margin = (1 - recipe["crop_pct"]) / 2
    square = ImageOps.fit(photo.convert("RGB"), recipe["input_size"][1:], bleed=margin)
    return ((np.asarray(square)[None] / 255 - recipe["mean"]) / recipe["std"]).astype(np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="an image file; by default, a photograph of a cat")
    args = parser.parse_args()
    try:
        photo = Image.open(args.photo) if args.photo else Image.fromarray(skimage.data.chelsea())
        photo = ImageOps.exif_transpose(photo)
    except OSError as error:
        parser.error(f"cannot read the photo: {error}")

    image, names = model_input(photo), configuration(NAMED_CLASSES)["id2label"]
    network = build(load_file(hf_hub_download(MODEL, "model.safetensors")))
    for chance, index in zip(*uk.top_k(uk.softmax(network(image)[0]), 5), strict=True):
        print(f"{chance:6.1%}  {names[str(index)]}", flush=True)
    seconds = min(timeit.repeat(lambda: network(image), number=1, repeat=5))
    print(f"One image takes {seconds * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
