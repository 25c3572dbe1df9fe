import pytest
import torch
from torch import nn
from torchvision import models

from common.base.errors import UserError
from common.checkpoint.weights import load_weights
from common.models.classifiers import build_classifier, build_image_model, place, usual_image_size
from common.models.size import count_parameters
from common.models.zoo import deit_tiny, fit_deit_weights
from common.optim.basic import fused_sgd, parameter_groups
from common.run.means import find_hits
from common.tasks.audio import output_frames
from common.tasks.recurrent import DeepSpeech, LanguageModel

PARAMETERS = {
    "mnist": {"lr": 7_850, "fcn5net": 199_210, "lenet": 61_706, "mnistnet": 21_840},
    "cifar10": {
        "resnet20": 269_722,
        "resnet56": 853_018,
        "resnet110": 1_727_962,
        "vgg16": 14_728_266,
        "vgg19": 20_040_522,
        "resnet18": 11_173_962,
        "resnet50": 23_520_842,
        "deit": 5_362_762,
    },
    "imagenet": {
        "resnet18": models.ResNet18_Weights.DEFAULT.meta["num_params"],
        "resnet50": models.ResNet50_Weights.DEFAULT.meta["num_params"],
        "alexnet": models.AlexNet_Weights.DEFAULT.meta["num_params"],
        "vgg16i": models.VGG16_Weights.DEFAULT.meta["num_params"],
        "googlenet": models.GoogLeNet_Weights.DEFAULT.meta["num_params"],
        "inceptionv3": 23_834_568,  # torchvision's without its auxiliary head
        "inceptionv4": 42_679_816,
        "deit": 5_717_416,
    },
}


def assert_every_parameter_has_a_gradient(model, outputs):
    outputs.square().mean().backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("dataset", "name"), [(dataset, name) for dataset in PARAMETERS for name in PARAMETERS[dataset]]
)
def test_image_models(dataset, name):
    classes, size = 1000 if dataset == "imagenet" else 10, usual_image_size(name, dataset)
    model = build_image_model(name, dataset, classes, size)
    assert count_parameters(model) == PARAMETERS[dataset][name]
    logits = model(torch.randn(1, 1 if dataset == "mnist" else 3, size, size))
    assert logits.shape == (1, classes)
    assert_every_parameter_has_a_gradient(model, logits)


def test_the_recurrent_models():
    words, speech = LanguageModel(10_000), DeepSpeech(29)
    assert (count_parameters(words), count_parameters(speech)) == (66_034_000, 27_569_568)
    assert_every_parameter_has_a_gradient(words, words(torch.tensor([[1, 2, 3]]))[0])
    assert_every_parameter_has_a_gradient(speech, speech(torch.randn(2, 161, 9), torch.tensor([9, 6])))


def test_a_model_that_does_not_fit_lists_those_that_do():
    with pytest.raises(UserError, match="lr, fcn5net, lenet, mnistnet"):
        build_image_model("resnet20", "mnist", 10, 28)


@pytest.mark.parametrize("frames", [1, 12, 31])
def test_padding_never_changes_an_utterances_output(frames):
    torch.manual_seed(0)
    model, spectrograms = DeepSpeech(29, width=16, layers=2), torch.randn(2, 161, 60)
    spectrograms[0, :, frames:] = 0
    with torch.no_grad():
        for _ in range(3):  # so that BatchNorm would turn padding into something other than zeros
            model(spectrograms + 1, torch.tensor([60, 60]))
        padded = model.eval()(spectrograms, torch.tensor([frames, 60]))
        alone = model(spectrograms[:1, :, :frames], torch.tensor([frames]))
    torch.testing.assert_close(padded[:1, : output_frames(frames)], alone, rtol=1e-4, atol=1e-6)


def released_deit():
    shapes = {"cls_token": (1, 1, 192), "pos_embed": (1, 197, 192)}
    layers = {"patch_embed.proj": (192, 3, 16, 16), "norm": (192,), "head": (1000, 192)}
    block = {
        "norm1": (192,),
        "attn.qkv": (576, 192),
        "attn.proj": (192, 192),
        "norm2": (192,),
        "mlp.fc1": (768, 192),
        "mlp.fc2": (192, 768),
    }
    layers |= {f"blocks.{number}.{name}": shape for number in range(12) for name, shape in block.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def test_released_deit_weights_fit_a_smaller_image():
    released, model = released_deit(), deit_tiny(10, 32)
    released["pos_embed"][0, 1:] = torch.arange(14.0).repeat_interleave(14)[:, None]  # its row
    load_weights(model, fit_deit_weights(released, model), "the test")
    assert torch.equal(model.encoder.layers[11].self_attention.in_proj_bias, released["blocks.11.attn.qkv.bias"])
    patch = torch.randn(1, 3, 4, 4)
    enlarged = patch.repeat_interleave(4, 2).repeat_interleave(4, 3)
    response = torch.conv2d(enlarged, released["patch_embed.proj.weight"], released["patch_embed.proj.bias"])
    torch.testing.assert_close(model.conv_proj(patch), response, rtol=1e-3, atol=1e-3)
    places = model.encoder.pos_embedding[0].detach()
    assert torch.equal(places[0], released["pos_embed"][0, 0])
    rows = (torch.arange(8) + 0.5) * 14 / 8 - 0.5
    torch.testing.assert_close(places[1:, 0], rows.repeat_interleave(8), rtol=0, atol=0.15)


@pytest.mark.parametrize(("name", "size"), [("inception_v3", 299), ("googlenet", 64), ("vit_b_32", 64)])
def test_models_with_special_needs_return_plain_logits(name, size):
    with torch.device("meta"):
        assert build_classifier(name, 7, size)(torch.zeros(2, 3, size, size)).shape == (2, 7)


def test_nothing_in_the_model_is_left_on_the_cpu():
    meta = torch.device("meta")
    model = place(build_classifier("resnet18", 4, 32), meta, channels_last=True)
    logits, labels = model(torch.zeros(2, 3, 32, 32, device=meta)), torch.zeros(2, dtype=torch.int64, device=meta)
    nn.functional.cross_entropy(logits, labels).backward()
    momentum = [state["momentum_buffer"] for state in fused_sgd(parameter_groups(model), 0.1, 0.9, 0).state.values()]
    tensors = [*momentum, *(parameter.grad for parameter in model.parameters()), find_hits(logits, labels)]
    assert {tensor.device for tensor in tensors} == {meta}
