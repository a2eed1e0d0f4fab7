"""An encoder is all of its weights, and takes its input as its makers say."""

import json

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

from mil_engine.core.errors import ModelError
from mil_train.extraction.encoders.choice import EncoderChoice
from mil_train.extraction.encoders.load import load_encoder


@pytest.mark.parametrize("name", ["resnet18", "timm:resnet18"])
@pytest.mark.parametrize("kind", ["unrelated", "prefixed", "short", "deeper", "empty"])
def test_a_file_that_is_not_the_encoders_is_refused(tmp_path, name, kind):
    own = timm.create_model("resnet34" if kind == "deeper" else "resnet18").state_dict()
    tensors = {
        "unrelated": {"a": torch.ones(3)},
        "prefixed": {f"backbone.{key}": value for key, value in own.items()},
        "short": {key: value for key, value in own.items() if key != "layer3.0.bn1.weight"},
        "deeper": own,
        "empty": {},
    }
    torch.save(tensors[kind], tmp_path / "w.pth")
    with pytest.raises(ModelError, match="not the weights of"):
        load_encoder(EncoderChoice(name, weights=tmp_path / "w.pth"))


def test_weights_that_hold_nan_are_refused(tmp_path):
    tensors = timm.create_model("resnet18").state_dict()
    tensors["conv1.weight"][0] = torch.nan
    torch.save(tensors, tmp_path / "w.pth")
    with pytest.raises(ModelError, match="NaN"):
        load_encoder(EncoderChoice("resnet18", weights=tmp_path / "w.pth"))


@pytest.mark.parametrize("name", ["test_vit3.r160_in1k", "test_convnext.r160_in1k"])
def test_a_timm_model_gives_its_own_features(tmp_path, name):
    model = timm.create_model(name).eval()
    torch.save(model.state_dict(), tmp_path / "w.pth")
    choice = EncoderChoice(f"timm:{name}", weights=tmp_path / "w.pth", recipe="plain")
    network, recipe = load_encoder(choice)
    assert (recipe.patch_px, recipe.crop_px, recipe.resample) == (168, 160, "bicubic")
    patches = torch.randint(256, (2, 168, 168, 3), dtype=torch.uint8)
    images = ((patches[:, 4:-4, 4:-4] / 255 - torch.tensor(recipe.mean)) / torch.tensor(recipe.std)).permute(0, 3, 1, 2)
    expected = model.forward_head(model.forward_features(images), pre_logits=True)
    assert torch.allclose(network(patches), expected, atol=1e-4)

    stored = recipe.model_copy(update={"patch_px": 160, "crop_px": None, "resample": "bilinear", "pooling": "mean"})
    assert load_encoder(choice, stored)[1] == stored


@pytest.fixture
def hub_folder(tmp_path):
    config = transformers.ResNetConfig(depths=[1], hidden_sizes=[8], embedding_size=8)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    settings = {"size": 224, "crop_pct": 0.875, "resample": 3, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    return tmp_path


def test_a_hub_model_follows_its_processor(hub_folder):
    recipe = load_encoder(EncoderChoice("hf-hub:a/b", weights=hub_folder))[1]
    assert (recipe.patch_px, recipe.crop_px, recipe.resample, recipe.width) == (256, 224, "bicubic", 8)


def test_a_hub_model_with_tensors_left_over_or_code_of_its_own_is_refused(hub_folder):
    weights, config = hub_folder / "model.safetensors", hub_folder / "config.json"
    save_file(load_file(weights) | {"resnet.registers": torch.ones(4)}, hub_folder / "more", {"format": "pt"})
    (hub_folder / "more").replace(weights)
    with pytest.raises(ModelError, match="left over"):
        load_encoder(EncoderChoice("hf-hub:a/b", weights=hub_folder))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": {"AutoModel": "own.Model"}}))
    with pytest.raises(ModelError, match="code of its own"):
        load_encoder(EncoderChoice("hf-hub:a/b", weights=hub_folder))
