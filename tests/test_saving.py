"""Model files: exact round trips, damage, and the files of earlier releases."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import posetorch as pt
from posetorch.io.weights import read_weights, write_weights

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = sorted(file.stem for file in FIXTURES.glob("*.safetensors"))


def same(first, second):
    torch.testing.assert_close(first.columns, second.columns, rtol=0, atol=0, equal_nan=True)


def test_every_estimator_has_a_released_file():
    kinds = {type(pt.load(FIXTURES / f"{name}.safetensors")) for name in RELEASED}
    assert kinds == {pt.Bilinear, pt.AsymmetricBilinear, pt.Localizer, pt.GraspPipeline}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_file_opens_and_predicts_as_it_did(name, device, tmp_path):
    model, image = pt.load(FIXTURES / f"{name}.safetensors"), FIXTURES / f"{name}.png"
    before = model.predict(image)
    for column, want in json.loads((FIXTURES / f"{name}.json").read_text()).items():
        # So small a localiser has a flat minimum in tilt, where any search ends a little apart.
        slack = 0.25 if name == "localizer" and column in ("pitch", "yaw") else 0.05
        assert before.column(column).tolist() == pytest.approx(want, abs=slack)
    assert pt.evaluate(model.to(device).predict(image), before)["rotation_max"] < 0.05
    model.save(tmp_path / "again.safetensors")
    same(pt.load(tmp_path / "again.safetensors").predict(image), before)
    released, again = map(
        read_weights, (FIXTURES / f"{name}.safetensors", tmp_path / "again.safetensors")
    )
    assert again[0] == released[0]
    torch.testing.assert_close(again[1], released[1], rtol=0, atol=0)


def test_round_trips_are_bit_exact(part, localizer, tmp_path):
    model, test = localizer("b"), part("b").split("test")[:3]
    model.save(tmp_path / "m.safetensors")
    loaded, blank = pt.load(tmp_path / "m.safetensors"), pt.Localizer()
    blank.load_state_dict(model.state_dict())
    assert repr(loaded) == repr(model)
    same(loaded.predict(test), model.predict(test))
    same(blank.predict(test), model.predict(test))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: data[:-5] + b"12345", "damaged"),
        (lambda data: data.replace(b'"format_version":"1"', b'"format_version":"9"'), "upgrade"),
        (lambda data: safetensors.torch.save({"a": torch.ones(1)}), "not a posetorch model"),
    ],
)
def test_a_bad_file_names_the_cause(damage, message, tmp_path):
    (tmp_path / "m").write_bytes(damage((FIXTURES / "bilinear.safetensors").read_bytes()))
    with pytest.raises(pt.InputError, match=message):
        pt.load(tmp_path / "m")


@pytest.mark.parametrize("origin", ["class", "user_class"])
def test_only_our_own_classes_are_instantiated(origin, tmp_path):
    description, tensors = read_weights(FIXTURES / "bilinear.safetensors")
    description["estimator"] = {origin: "pathlib.Path", "arguments": {}}
    write_weights(tmp_path / "m", description, tensors)
    with pytest.raises(pt.InputError, match="not part of posetorch"):
        pt.load(tmp_path / "m")
