import shutil

import numpy as np
import pytest
import torch
import transformers

from memcap_ray.core.errors import InputError
from memcap_ray.encoders.config import EncoderConfig, load_encoder
from memcap_ray.encoders.store import encode_examples


def grid(folder, **settings):
    return load_encoder(EncoderConfig(**{"backbone": str(folder), "image_size": 32, "grid": 2, **settings}))


@pytest.mark.parametrize(("name", "leading"), [("vit", 1), ("dinov2", 5), ("clip", 1), ("siglip", 0), ("resnet", 0)])
def test_regions_are_the_whole_image_and_the_means_of_the_models_own_cells(tiny, pictures, name, leading):
    processor = transformers.AutoImageProcessor.from_pretrained(tiny(name))
    pixels = processor(pictures[1], do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
    model = transformers.AutoModel.from_pretrained(tiny(name))
    with torch.no_grad():
        output = getattr(model, "vision_model", model)(pixel_values=pixels)
    hidden = output.last_hidden_state[0].numpy()
    cells = hidden.transpose(1, 2, 0) if name == "resnet" else hidden[leading:].reshape(4, 4, -1)
    quarters = [cells[row : row + 2, column : column + 2].mean((0, 1)) for row in (0, 2) for column in (0, 2)]
    whole = output.pooler_output[0] if name == "siglip" else hidden[0] if leading else cells.mean((0, 1))

    features = grid(tiny(name)).encode(pictures)[1]
    np.testing.assert_allclose(features.vectors_MD, [whole, *quarters], rtol=2e-3, atol=1e-3)
    np.testing.assert_array_equal(features.image_G, features.vectors_MD[0])
    assert features.boxes_M4[:3].tolist() == [[0, 0, 1, 1], [0, 0, 0.5, 0.5], [0.5, 0, 1, 0.5]]
    assert grid(tiny(name), image_size=48).encode(pictures)[0].vectors_MD.shape == (5, 16)


def test_the_fingerprint_covers_weights_and_preprocessing_but_not_the_folder(tiny, tmp_path):
    first = grid(tiny("vit"))
    assert grid(shutil.copytree(tiny("vit"), tmp_path / "copy")).fingerprint == first.fingerprint
    others = [grid(tiny("vit", 1)), grid(tiny("vit"), grid=3), grid(tiny("vit"), image_size=48)]
    assert len({encoder.fingerprint for encoder in [first, *others]}) == 4


def test_a_folder_with_no_model_is_one_message(tmp_path):
    with pytest.raises(InputError, match="cannot load the Hugging Face model"):
        grid(tmp_path)


def test_truncated_weights_are_one_message(tiny, tmp_path):
    weights = shutil.copytree(tiny("vit"), tmp_path / "copy") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"cannot load the Hugging Face model {weights.parent}"):
        grid(weights.parent)


def test_a_bad_image_fails_alone(tiny, pictures, example, tmp_path):
    examples = [example("a", pictures[0]), example("none"), example("b", pictures[1])]
    (tmp_path / "a.png").write_text("not pixels")
    encoder = grid(tiny("vit"))
    broken, absent, good = encode_examples(encoder, examples)
    assert "a.png" in str(broken) and "has no file" in str(absent)
    np.testing.assert_array_equal(good.vectors_MD, encoder.encode([pictures[1]])[0].vectors_MD)
