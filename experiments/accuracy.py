"""The accuracy figures in the docs: `python experiments/accuracy.py NAME [--data FOLDER]`.

The real sets are read from FOLDER: coil20/, dino/, stereo/, linemod_crops/, meshes/ and lmo/.
"""

import argparse
from pathlib import Path

import numpy as np
import peers
import torch
from torch.nn.functional import normalize, pad

import posetorch as pt
from posetorch.datasets import axle, belt, cad, neighbors, parts, scenes
from posetorch.datasets.varied import VariedPart
from posetorch.metrics import pose_errors
from posetorch.render import render


def show(name, poses, truth, *keys, symmetries=None):
    got = pt.evaluate(poses, truth, symmetries)
    print(
        name,
        *(f"{key}={got[key]:.3g}" for key in ("found_percent", "fail_percent", *keys)),
        flush=True,
    )


def percent(rows):
    return f"{100 * rows.float().mean():.1f}%"


def photos(data, device):
    """Bilinear beside kernel ridge, on COIL-20 and the dino."""
    coil = [pt.read_views(folder) for folder in sorted((data / "coil20").iterdir())]
    random = torch.Generator().manual_seed(0)
    cases = {
        "COIL-20": [(v.split("train"), v.split("test")) for v in coil],
        "COIL-20, 24 random views": [
            (v[r], v[~r]) for v in coil for r in [torch.randperm(72, generator=random) < 24]
        ],
        "dino": [(v.split("train"), v.split("test")) for v in [pt.read_views(data / "dino")]],
    }
    for name, pairs in cases.items():
        truth = pt.Poses.cat([test.poses for _, test in pairs])
        for label, make in (
            ("Bilinear", lambda: pt.Bilinear().to(device)),
            ("ridge", peers.ThumbnailRidge),
        ):
            poses = pt.Poses.cat([make().fit(train).predict(test.images) for train, test in pairs])
            show(f"{name}, {label}:", poses, truth, "rotation_median", "yaw_median", "yaw_within_5")
    others = [
        pt.Bilinear().fit(v.split("train")).predict(o.images[::6]).found
        for v in coil
        for o in coil
        if o is not v
    ]
    print("COIL-20, another object found:", percent(torch.cat(others)))


def rejection(data, device):
    """What Bilinear finds that it should not: noise, other parts, other angles, shifts, lights."""
    crops = [pt.read_views(data / "linemod_crops" / name) for name in ("ape", "cat")]
    noise = torch.rand(200, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    for name, own, other in zip(("ape", "cat"), crops, crops[::-1], strict=True):
        model = pt.Bilinear().to(device).fit(own.split("train"))
        cases = {"own": own.split("test"), "the other": other.split("test"), "noise": noise}
        print(name, *(f"{n} {percent(model.predict(x).found)};" for n, x in cases.items()))
    rows = {}
    for views in map(pt.read_views, sorted((data / "coil20").iterdir())):
        train, test = views.split("train"), views.split("test")
        model, images = pt.Bilinear().to(device).fit(train), test.images / 255
        rows.setdefault("ordinary, found", []).append(model.predict(test).found)
        changed = {
            f"shifted {name}": pad(images, reach, mode="replicate")
            for name, reach in (("right", (10, -10, 0, 0)), ("up", (0, 0, -10, 10)))
        }
        changed["side light"] = (images * torch.linspace(0.5, 1.5, 128)).clamp_max(1)
        for name, some in changed.items():
            poses = model.predict(some)
            wrong = ((poses.yaw.cpu() - test.poses.yaw + 180) % 360 - 180).abs() > 9
            rows.setdefault(f"{name}, found", []).append(poses.found)
            rows.setdefault(f"{name}, found and over 9 degrees off", []).append(wrong)
        for name, taught in (("every 20", train), ("every 5", views)):
            model.fit(taught[taught.poses.yaw <= 100])
            behind = views[(views.poses.yaw >= 140) & (views.poses.yaw <= 320)]
            found = model.predict(behind).found
            rows.setdefault(f"taught 0 to 100 {name}, found at 140 to 320", []).append(found)
    for name, objects in rows.items():
        print(f"COIL-20, {name}:", percent(torch.cat(objects)))


def axles(data, device):
    """The three bilinear models on the axle."""
    keys, views = (
        ("pitch_mean", "yaw_mean", "yaw_within_5"),
        axle.axle(off_grid=True, device=device),
    )
    model = pt.Bilinear().to(device).fit(views.split("train"))
    show("off the grid:", model.predict(views.split("test")), views.split("test").poses, *keys)
    test, paper = (
        axle.axle(device=device).split("test"),
        pt.Bilinear.paper().fit(views.split("train")),
    )
    for name, rows in (("above 20", test.poses.pitch > 20), ("below 20", test.poses.pitch < 20)):
        show(f"paper, {name}:", paper.predict(test[rows]), test[rows].poses, *keys)
    views = axle.axle_lights(device=device)
    model, test = pt.AsymmetricBilinear().to(device).fit(views.split("train")), views.split("test")
    show("new light:", model.predict(test[100:]), test[100:].poses, *keys)
    show("adapted:", model.adapt(test[:100].images).predict(test[100:]), test[100:].poses, *keys)


def plain(data, device):
    """The localiser on the three parts."""
    keys = [f"success_{name}_mean" for name in ("translation", "roll", "external")]
    for name in "abc":
        views = parts.part(name=name, device=device)
        train, test = views.split("train"), views.split("test")
        holes = torch.rand(test.depth.shape, generator=torch.Generator().manual_seed(0)) < 0.1
        far = test.with_depth((test.depth + 300) * (test.masks & ~holes))
        for channels in (None, ["color", "depth"], ["color"], ["color", "edges"]):
            model = pt.Localizer(channels=channels).to(device).fit(train)
            show(f"({name}) {channels}:", model.predict(test), test.poses, *keys)
            if channels == ["color", "depth"]:
                show(
                    f"({name}) noisy, before a wall:",
                    model.predict(scenes.sensed(test)),
                    test.poses,
                    *keys,
                )
                show(f"({name}) further, with holes:", model.predict(far), test.poses, *keys)
        for channels in (["gray"], ["color"], ["color", "depth"]):
            model = pt.Localizer.paper(channels=channels).to(device).fit(train)
            show(f"({name}) paper {channels}:", model.predict(test), test.poses, *keys)


def varied(data, device):
    """Generated parts under a sensor's noise. Constants were chosen on the seeds under 10."""
    keys, rows = (
        ["fail_percent", *(f"success_{n}_mean" for n in ("translation", "roll", "external"))],
        {},
    )
    for part in map(VariedPart.of, range(10, 25)):
        train, test = part.train(), part.test()
        model = pt.Localizer().to(device).fit(train)
        for name, poses in (
            ("colour and depth", model.predict(test)),
            ("colour", model.predict(test.images)),
        ):
            show(f"{part.name}, {name}:", poses, test.poses, *keys[1:], symmetries=part.symmetry)
            got = pt.evaluate(poses, test.poses, part.symmetry)
            rows.setdefault(name, []).append([got[key] for key in keys])
    for name, figures in rows.items():
        print(
            name,
            "median",
            np.median(figures, axis=0).round(2),
            "worst",
            np.max(figures, axis=0).round(2),
        )


def backdrops(data, count, seed):
    """Pieces of LM-O's photos if `data` is given, or else made-up clutter."""
    if data is None:
        return scenes.clutter(count, (256, 256), seed)
    images = pt.Views(sorted(data.glob("lmo/test/*/rgb/*"))).images
    draws = torch.rand(count, 3, generator=torch.Generator().manual_seed(seed))
    places = (draws * torch.tensor([len(images), 224, 384])).long().tolist()
    return torch.stack([images[i, :, y : y + 256, x : x + 256] for i, y, x in places])


def clutter(data, device):
    """The parts over photos and beside one another, in colour alone."""
    for name in "abc":
        train = parts.part(name=name, test_side=2, device=device).split("train").with_depth(None)
        model = pt.Localizer().to(device).fit(train)
        other = "bca"["abc".index(name)]
        beside = parts.sequence(other, 3, 8, seed=1).images.roll(128, 3)
        behind = backdrops(data, 64, 0).where(
            (beside - 115.0).abs().amax(dim=1, keepdim=True) < 4, beside
        )
        views = parts.sequence(name, 3, 8, background=behind)
        show(f"({name}) clutter:", model.predict(views.images), views.poses)
        hidden = scenes.occluded(views, backdrops(data, 64, 1), 0.3)
        show(f"({name}) 30% hidden:", model.predict(hidden.images), views.poses)
        print(f"({name}) absent, found in", int(model.predict(behind[:60]).found.sum()), "of 60")
        frames = (
            views.images[:40]
            .unflatten(0, (10, 2, 2))
            .permute(0, 3, 1, 4, 2, 5)
            .reshape(10, 3, 512, 512)
        )
        found, tile = model.detect(frames).to("cpu"), torch.arange(40)
        truth = torch.stack(
            [
                views.poses.x[:40] + tile % 2 * 256,
                views.poses.y[:40] + tile // 2 % 2 * 256,
                tile // 4 * 1e3,
            ],
            1,
        )
        near = torch.cdist(truth, torch.stack([found.x, found.y, found.image_index * 1e3], 1)) < 10
        hits = int(near.any(dim=1).sum())
        print(f"({name}) detect: {hits} of 40, {len(found) - hits} extra")
        model = pt.Localizer(scales=(0.7, 1.3)).to(device).fit(train)
        sized = [
            parts.sequence(
                name, 3, 3, seed=i, scale=0.7 + i / 10, background=behind[i * 9 : i * 9 + 9]
            )
            for i in range(7)
        ]
        sized = pt.Views.cat(sized)
        show(f"({name}) 0.7 to 1.3:", model.predict(sized.images), sized.poses)


def crops(data, device):
    """Real crops without masks, beside the training view that correlates best."""
    for folder in sorted((data / "linemod_crops").iterdir()):
        views = pt.read_views(folder)
        train, test = views.split("train"), views.split("test")
        seen, known = (v.images.flatten(1).float() for v in (test, train))
        seen, known = (normalize(x - x.mean(dim=1, keepdim=True)) for x in (seen, known))
        ours = pt.Localizer().to(device).fit(train).predict(test)
        for name, poses in (
            ("Localizer", ours),
            ("nearest view", train.poses[(seen @ known.T).argmax(dim=1)]),
        ):
            errors = pose_errors(poses, test.poses)["rotation"].nan_to_num(180)
            print(
                f"{folder.name}, {name}: median {errors.median():.2f},",
                f"within 10: {percent(errors < 10)}",
            )


def meshes(data, device):
    """Untextured T-LESS parts from their files, under other lights and over photos."""
    declared = {"tless_14": "z:inf", "tless_21": None, "tless_27": "z:4", "tless_29": "z:2"}
    draws = torch.rand(5, 60, generator=torch.Generator().manual_seed(0)) * 2 - 1
    truth = pt.Poses(
        pitch=draws[0].asin().rad2deg(),
        yaw=draws[1] * 180,
        roll=draws[2] * 180,
        x=127.5 + 40 * draws[3],
        y=127.5 + 40 * draws[4],
    )
    for name, symmetry in declared.items():
        mesh = pt.read_mesh(data / "meshes" / f"{name}.ply")
        model = pt.Localizer().to(device).fit(pt.render_views(mesh, device=device))
        scale = 0.45 * 128 / float(mesh.vertices.norm(dim=1).max())
        shift = torch.stack([*(40 * draws[3:] / scale), torch.full((60,), 1000)], dim=1)
        looks = cad.varied_light(60, seed=1) | {"background": backdrops(data, 60, 2)}
        images = render(mesh, truth.rotation, shift, scale=scale, **looks).images
        show(f"{name}:", model.predict(images), truth, "rotation_median", symmetries=symmetry)


def stereo(data, device):
    """Displacement beside SGBM on real pairs, and Depth1 beside Depth4 on part (a)."""
    for folder in sorted((data / "stereo").iterdir()):
        left, right = pt.Views([folder / "left.png", folder / "right.png"]).images
        truth = torch.tensor(np.load(folder / "disparity.npy")).float()
        known = pt.Views(folder / "nonocc.png").images[0, 0] > 0
        print(folder.name, "SGBM", percent(((peers.sgbm(left, right) - truth).abs() > 2)[known]))
        for along in (None, (1, 0)):
            for name, other in (
                ("", right / 255),
                (", gain and gamma", 0.7 * (right / 255) ** 1.4),
            ):
                d, trust = (
                    x[0].cpu()
                    for x in pt.functional.displacement(
                        left[None].to(device) / 255, other[None].to(device), along
                    )
                )
                bad, trust = ((d[0] + truth).abs() > 2)[known], trust[known]
                print(
                    f"  along={along}{name}: {percent(bad)},",
                    f"reliable half {100 * bad[trust > trust.median()].float().mean():.2f}%",
                )
        moved = (
            torch.fft.fft2(left / 255)
            * (
                -2j
                * torch.pi
                * (
                    0.3 * torch.fft.fftfreq(left.shape[2])
                    - 0.45 * torch.fft.fftfreq(left.shape[1])[:, None]
                )
            ).exp()
        )
        d = pt.functional.displacement(left[None] / 255, torch.fft.ifft2(moved).real[None])[0]
        error = (d[0, :, 20:-20, 20:-20] - torch.tensor([0.3, -0.45])[:, None, None]).norm(dim=0)
        print(f"  sub-pixel shift: mean error {error.mean():.3f}")
    views = parts.sequence("a", 0, 16)
    others, rows, images = (
        neighbors.choose_neighbors(views, 4),
        slice(0, 256, 17),
        views.images / 255,
    )
    motions = neighbors.relative_motion(views, others, (256, 256))
    for count in (1, 4):
        z, weight = pt.functional.weighted_depth(
            images[rows], images[others[rows, :count]], motions[rows, :count]
        )
        error = (z / weight.clamp_min(1e-6) - views.depth[rows] + 1000)[views.masks[rows]]
        print(f"Depth{count}: median error {error.abs().median():.2f} px")


def rightly_grasped(poses, truth):
    """Within 3 pixels, 3 degrees of tilt and 2 of heading."""
    errors = pose_errors(poses, truth)
    return ((errors["translation"] < 3) & (errors["pitch"] < 3) & (errors["yaw"] < 2)).cpu()


def grasp(data, device):
    """The grasp pipeline on 300 frames of the belt."""
    views = belt.belt(frames=300, device=device)
    test, keys = (
        views.split("test"),
        [f"{n}_median" for n in ("translation", "pitch", "yaw", "height")],
    )
    for name, make in (("default", pt.GraspPipeline), ("paper", pt.GraspPipeline.paper)):
        model = make(axle.GEOMETRY).to(device).fit(views.split("train"))
        errors = pose_errors(poses := model.predict(test), test.poses)
        right = rightly_grasped(poses, test.poses)
        show(
            f"{name}: right {percent(right)}, within 10 px {percent(errors['translation'] < 10)},",
            poses,
            test.poses,
            *keys,
        )


def shafts(data, device):
    """The grasp pipeline on thin stepped shafts. Constants were chosen on the seeds under 20."""
    for seed in range(20, 26):
        part = belt.stepped_shaft(seed)
        yaw = (-90, 90) if seed % 3 else (-180, 180)
        taught = pt.render_belt_views(part, yaw=yaw, scale=axle.SCALE, device=device)
        test = belt.belt_frames(80, 100 + seed, part)
        poses = pt.GraspPipeline(part).to(device).fit(taught).predict(test)
        right = rightly_grasped(poses, test.poses)
        wrong = poses.found.cpu() & ~right
        print(f"shaft {seed}: right {percent(right)}, found but wrong {percent(wrong)}", flush=True)


def minima(data, device):
    """Whether local minima of Algorithm II explain the paper's errors under 20 degrees."""
    views = axle.axle(device=device)
    head, test = pt.Bilinear.paper().fit(views.split("train")).state[0], views.split("test")
    z, W = torch.cat([head.encode(f) for f in test.batches()]), head.lattice.W[0]
    A, B = head.lattice.A[:, 0], head.lattice.B[:, 0]
    runs = [pt.functional.infer_factors(W, start, z) for start in (B, *B.split(1))]
    costs = torch.stack([(z - torch.einsum("ijk,ni,nj->nk", W, a, b)).norm(dim=1) for a, b in runs])
    low = test.poses.pitch < 20
    print(
        "under 20 degrees, a restart finds a lower minimum for",
        percent((costs.amin(0) < 0.99 * costs[0])[low]),
    )
    for name, run in (
        ("from the mean", torch.zeros(len(z)).long()),
        ("best of 19 starts", costs.argmin(0)),
    ):
        a, b = (
            torch.stack(factor)[run, torch.arange(len(z))] for factor in zip(*runs, strict=True)
        )
        row = pt.functional.identify(pt.functional.pin_scale(a, b, B)[0], A, 2)[1]
        print(
            f"{name}: mean pitch error",
            f"{(head.lattice.nodes[0][row, 0] - test.poses.pitch)[low].abs().mean():.2f}",
        )


BUILT_IN = {f.__name__: f for f in (axles, minima, plain, varied, clutter, grasp, shafts)}
REAL = {f.__name__: f for f in (photos, rejection, stereo, crops, meshes)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=BUILT_IN | REAL)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    if given.name in REAL and given.data is None:
        parser.error(f"{given.name} needs --data")
    (BUILT_IN | REAL)[given.name](given.data, given.device)
