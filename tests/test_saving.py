"""Model files: exact round trips, damage, and the files of earlier releases."""

import copy
import inspect
import json
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

import posetorch as pt
from posetorch.core import quantizing, records
from posetorch.io.weights import read_weights, write_weights

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = sorted(
    str(file.relative_to(FIXTURES).with_suffix("")) for file in FIXTURES.rglob("*.safetensors")
)


def same(first, second):
    torch.testing.assert_close(first.columns, second.columns, rtol=0, atol=0, equal_nan=True)


def assert_holds(node, tensors, earlier, earlier_tensors):
    """Whatever the `earlier` description has, `node` has too."""
    if isinstance(earlier, dict) and "tensor" in earlier:
        assert torch.equal(tensors[node["tensor"]], earlier_tensors[earlier["tensor"]])
    elif isinstance(earlier, dict):
        for key, item in earlier.items():
            assert_holds(node.get(key), tensors, item, earlier_tensors)
    elif isinstance(earlier, list):
        for ours, item in zip(node, earlier, strict=True):
            assert_holds(ours, tensors, item, earlier_tensors)
    else:
        assert node == earlier


def test_every_estimator_has_a_released_file():
    kinds = {type(pt.load(FIXTURES / f"{name}.safetensors")) for name in RELEASED}
    assert kinds == {pt.Bilinear, pt.AsymmetricBilinear, pt.Localizer, pt.GraspPipeline}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_file_opens_and_predicts_as_it_did(name, device, tmp_path):
    model, image = pt.load(FIXTURES / f"{name}.safetensors"), FIXTURES / f"{name}.png"
    depth = file if (file := FIXTURES / f"{name}-depth.png").exists() else None
    before = model.predict(image, depth)
    for column, want in json.loads((FIXTURES / f"{name}.json").read_text()).items():
        # So small a localiser has a flat minimum in tilt, where any search ends a little apart.
        slack = 0.25 if name == "localizer" and column in ("pitch", "yaw") else 0.05
        assert before.column(column).tolist() == pytest.approx(want, abs=slack)
    assert pt.evaluate(model.to(device).predict(image, depth), before)["rotation_max"] < 0.05
    model.save(tmp_path / "again.safetensors")
    same(pt.load(tmp_path / "again.safetensors").predict(image, depth), before)
    released, again = map(
        read_weights, (FIXTURES / f"{name}.safetensors", tmp_path / "again.safetensors")
    )
    assert_holds(*again, *released)


@pytest.mark.parametrize("name", ["localizer", "format-2/localizer"])
def test_only_the_old_default_min_score_becomes_the_new_one(name, tmp_path):
    description, tensors = read_weights(FIXTURES / f"{name}.safetensors")
    for saved, opened in ((0.55, pt.Localizer().min_score), (0.7, 0.7)):
        description["estimator"]["fields"]["min_score"] = saved
        write_weights(tmp_path / "old", description, tensors)
        model = pt.load(tmp_path / "old")
        assert model.min_score == opened
    model.min_score = 0.55
    model.save(tmp_path / "new")
    assert pt.load(tmp_path / "new").min_score == 0.55


def test_round_trips_are_bit_exact(part, localizer, tmp_path):
    model, test = localizer("b"), part("b").split("test")[:3]
    model.save(tmp_path / "m.safetensors")
    loaded, blank = pt.load(tmp_path / "m.safetensors"), pt.Localizer()
    blank.load_state_dict(model.state_dict())
    assert repr(loaded) == repr(model)
    same(loaded.predict(test), model.predict(test))
    same(blank.predict(test), model.predict(test))


def test_a_rounded_table_takes_a_byte_for_each_value_and_any_other_stays_whole(tmp_path):
    random = torch.Generator().manual_seed(0)
    table = torch.randn(64, 4, 300, generator=random) * torch.logspace(-6, 4, 300)
    table[..., 0] = 0
    rounded = quantizing.rounded(table)
    assert ((rounded - table).abs() <= table.abs().amax(dim=0) / 253 + 2**-15).all()
    for tensor, bytes_each in ((rounded, 1), (table.half().float(), 2), (table, 4)):
        write_weights(tmp_path / "m", None, {"table": tensor})
        assert (tmp_path / "m").stat().st_size // table.numel() == bytes_each
        assert torch.equal(read_weights(tmp_path / "m")[1]["table"].float(), tensor)


def test_bytes_in_a_file_are_read_as_codes_times_steps(tmp_path):
    codes, steps = torch.tensor([[1, -127], [3, 0]]).char(), torch.tensor([0.5, 2]).half()
    write_weights(tmp_path / "m", None, {"table.codes": codes, "table.steps": steps})
    assert read_weights(tmp_path / "m")[1]["table"].tolist() == [[0.5, -254], [1.5, 0]]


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


@pytest.mark.parametrize("origin", ["kind", "user_class"])
def test_only_our_own_classes_are_instantiated(origin, tmp_path):
    description, tensors = read_weights(FIXTURES / "bilinear.safetensors")
    description["estimator"] = {origin: "pathlib.Path", "fields": {}}
    write_weights(tmp_path / "m", description, tensors)
    with pytest.raises(pt.InputError, match="not part of posetorch"):
        pt.load(tmp_path / "m")


def test_every_released_kind_and_field_is_still_read():
    released = json.loads((FIXTURES / "format-2" / "schema.json").read_text())
    pt.load(FIXTURES / "bilinear.safetensors")  # Loading imports every kind.
    assert released.keys() == records.KINDS.keys(), "add each new kind to the schema"
    for kind, names in released.items():
        fields = records.fields(records.KINDS[kind])
        assert set(names) <= fields.keys()
        assert all(fields[name] is not inspect.Parameter.empty for name in fields.keys() - names)


def test_a_file_does_not_depend_on_class_names(localizer, tmp_path):
    localizer("b").save(tmp_path / "before")
    try:
        for cls in records.KINDS.values():
            cls.__name__ = f"Renamed{cls.__name__}"
        pt.load(tmp_path / "before").save(tmp_path / "after")
    finally:
        for cls in records.KINDS.values():
            cls.__name__ = cls.__name__.removeprefix("Renamed")
    assert read_weights(tmp_path / "after")[0] == read_weights(tmp_path / "before")[0]


def test_a_section_from_a_later_release_is_named_and_never_dropped(localizer, tmp_path):
    localizer("b").save(tmp_path / "m")
    description, tensors = read_weights(tmp_path / "m")
    assert "relative_depth" not in description["state"]["fields"]["levels"][0]["fields"]
    description["state"]["fields"]["hologram"] = 1
    write_weights(tmp_path / "m", description, tensors)
    with pytest.raises(pt.InputError, match=r"'hologram'.*upgrade"):
        pt.load(tmp_path / "m")


def test_a_model_keeps_its_own_constants(part, localizer, tmp_path):
    model, test = copy.deepcopy(localizer("b")), part("b").split("test")[:2]
    tuning = model.state.tuning
    model.remember(
        replace(model.state, tuning=replace(tuning, refining=replace(tuning.refining, light=1.0)))
    )
    model.save(tmp_path / "m")
    same(pt.load(tmp_path / "m").predict(test), model.predict(test))
    assert not torch.equal(model.predict(test).yaw, localizer("b").predict(test).yaw)
