"""Displacement and depth from neighbouring views, on motions that are known exactly."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import ndimage

import posetorch as pt
from posetorch import functional
from posetorch.datasets import neighbors, parts, scenes


@pytest.fixture(scope="module")
def texture():
    noise = np.random.default_rng(0).normal(size=(3, 128, 160))
    layers = sum(
        s * ndimage.gaussian_filter(n, s, mode="wrap")
        for n, s in zip(noise, (1, 3, 8), strict=True)
    )
    return 0.5 + 0.2 * layers


@pytest.fixture(scope="module")
def sequence():
    return parts.sequence("a", 0, 16)[[p * 16 + y for p in range(6, 9) for y in range(6, 9)]]


@pytest.mark.parametrize(
    ("shift", "along", "precise"),
    [
        ((0.3, -0.45), None, False),
        ((-11.25, 6.5), None, False),
        ((14.4, 0), (1, 0), True),
        ((14.4, 0), (1, 0), False),
        ((-6.3, 8.4), (3, -4), False),
    ],
)
def test_a_shift_is_recovered_whatever_the_gain_and_gamma(shift, along, precise, texture, device):
    moved = np.fft.ifft2(ndimage.fourier_shift(np.fft.fft2(texture), shift[::-1])).real
    image, neighbor = (
        torch.tensor(x).float()[None, None].to(device)
        for x in (texture, 0.7 * moved.clip(0) ** 1.3)
    )
    d, reliability = functional.displacement(image, neighbor, along, precise=precise)
    error = (d[0, :, 20:-20, 20:-20].cpu() - torch.tensor(shift)[:, None, None]).norm(dim=0)
    assert error.mean() < 0.06 and reliability[0, 20:-20, 20:-20].median() > 0.5


def test_blank_areas_and_stripes_are_unreliable():
    stripes = [
        (0.5 + 0.3 * ((torch.arange(96) - s) * 0.8).sin()).expand(1, 1, 96, 96) for s in (0, 1)
    ]
    blanks = 0.5 + 0.004 * torch.randn(2, 1, 1, 96, 96)
    assert functional.displacement(*stripes)[1].mean() < 0.02
    assert functional.displacement(*blanks)[1].mean() < 0.02
    assert functional.displacement(*blanks, along=(1, 0))[1].mean() < 0.02
    assert functional.displacement(*stripes, along=(0, 1))[1].mean() < 0.02
    d, reliability = functional.displacement(*stripes, along=(1, 0))
    assert reliability.mean() > 0.5 and (d[0, 0, :, 8:-8] - 1).abs().max() < 0.1


def test_two_depths_in_each_of_two_directions(texture):
    behind = torch.tensor(np.tile(texture, (2, 2))).float()
    image, neighbor, truth = behind.clone(), behind.roll(4, 1), torch.full_like(behind, 4)
    image[80:170, 100:200] = neighbor[80:170, 117:217] = behind[:90, :100].flip(0) + 0.1
    truth[80:170, 100:200] = 17
    pairs = [torch.stack([x[:, :256], x[:, :256].T])[:, None] for x in (image, neighbor)]
    d, reliability = functional.displacement(*pairs, along=[(1, 0), (0, 1)])
    for shift, trust in ((d[0, 0], reliability[0]), (d[1, 1].T, reliability[1].T)):
        bad = (shift - truth[:, :256]).abs() > 1
        assert not bad[85:165, 105:195].any() and not bad[:70, :240].any()
        assert bad[trust > 0.5].float().mean() < 0.005 and (trust > 0.5).float().mean() > 0.7
    alone = functional.displacement(pairs[0][1:], pairs[1][1:], along=(0, 1))[0]
    torch.testing.assert_close(alone, d[1:])


def test_four_neighbours_beat_one(sequence, device):
    others = neighbors.choose_neighbors(sequence, 4)
    assert sorted(others[4].tolist()) == [1, 3, 5, 7]
    transforms = neighbors.relative_motion(sequence, others, (256, 256))[4]
    images, errors = sequence.images.to(device) / 255, []
    for count in (1, 4):
        weighted, weight = functional.weighted_depth(
            images[4], images[others[4, :count]], transforms[:count]
        )
        error = (weighted / weight.clamp_min(1e-6)).cpu() - (sequence.depth[4] - 1000)
        errors.append(error[sequence.masks[4]].abs().median())
    assert errors[1] < min(1, 0.8 * errors[0])


def test_the_two_kinds_of_depth_stay_apart(sequence):
    moving = pt.depth_from_neighbors(sequence, 1)
    assert moving.depth_kind == "neighbors" and moving.depth.min() < -5
    for model in (pt.Localizer(min_score=0), pt.Bilinear(factors=["pitch", "yaw"], min_score=0)):
        poses = model.fit(moving).predict(moving.images, moving.depth)
        assert pt.evaluate(poses, moving.poses)["external_median"] < 1  # Views are 4 degrees apart.
        for arguments in ([sequence], [sequence.images, sequence.depth]):
            with pytest.raises(pt.InputError, match="got sensor depth"):
                model.predict(*arguments)


def test_no_neighbour_and_no_parallax_are_named(sequence):
    with pytest.raises(pt.InputError, match="needs 4 neighbours"):
        pt.depth_from_neighbors(sequence[:3])
    with pytest.raises(pt.InputError, match="no parallax"):
        functional.weighted_depth(
            torch.rand(1, 32, 32), torch.rand(1, 1, 32, 32), torch.eye(4)[None]
        )


@pytest.mark.parametrize("along", [None, (1, 0)])
def test_bands_of_rows_give_what_the_whole_image_does(along, monkeypatch):
    image = scenes.clutter(1, (200, 90)).double() / 255
    pair = (image, image.roll(3, dims=3), along)
    whole = functional.displacement(*pair, precise=True)
    monkeypatch.setattr("posetorch.features.filters._BAND", 1)
    torch.testing.assert_close(functional.displacement(*pair, precise=True), whole)


def test_leaving_out_a_plain_background_keeps_the_depth(sequence, monkeypatch):
    views, spy = sequence[:2], Mock(wraps=functional.weighted_depth)
    monkeypatch.setattr("posetorch.datasets.neighbors.weighted_depth", spy)
    cropped = pt.depth_from_neighbors(views, 1).depth
    monkeypatch.setattr("posetorch.datasets.neighbors._PLAIN", -1)
    whole = pt.depth_from_neighbors(views, 1).depth
    small, large = (call.args[0].numel() for call in spy.call_args_list)
    assert small < large / 2
    assert (cropped - whole)[views.masks].abs().mean() < whole[views.masks].abs().mean() / 10
