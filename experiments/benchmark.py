"""Times each feature beside its peer: `python experiments/benchmark.py [--device cuda] [NAME...]`.

Each row has the median of some runs after a warm-up, their range, the peak memory of the
process with its data, and the accuracy. Each group runs in a process of its own. The peers
always run on the CPU.
"""

import argparse
import copy
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import cv2
import peers
import torch
import trimesh
from PIL import Image
from timing import report, timed
from torch.nn import functional

import posetorch as pt
from posetorch.datasets import axle, belt, parts, scenes, tabletop
from posetorch.datasets.varied import VariedPart
from posetorch.render import render
from posetorch.render.shapes import lathe

SMALL, LARGE = (480, 640), (1080, 1920)


def against(truth, symmetry=None):
    """A judge of poses."""

    def judge(poses):
        got = pt.evaluate(poses, truth, symmetry)
        errors = (
            f"{n} {got[key]:.2f}"
            for n in ("translation", "roll", "external")
            if (key := f"success_{n}_mean") in got
        )
        return ", ".join([f"{got['fail_percent']:.0f}% failed", *errors])

    return judge


def singly(predict, *batches):
    """A call that gives `predict` one image at a time."""
    return lambda: pt.Poses.cat([predict(*row) for row in zip(*batches, strict=True)])


def widened(planes, size):
    """`planes` (N, C, H, W) in the top left of a frame of `size`, their border repeated."""
    reach = (0, size[1] - planes.shape[3], 0, size[0] - planes.shape[2])
    return functional.pad(planes, reach, mode="replicate")


def files(device):
    with tempfile.TemporaryDirectory() as folder:
        for size, kind, count in (((240, 240), "png", 200), (LARGE, "png", 8), (LARGE, "jpg", 8)):
            paths = [f"{folder}/{index}.{kind}" for index in range(count)]
            Image.fromarray(scenes.clutter(1, size)[0].permute(1, 2, 0).numpy()).save(paths[0])
            for path in paths[1:]:
                shutil.copy(paths[0], path)
            name = f"{size[1]} x {size[0]} {kind}"
            ours = timed(f"read, {name}", lambda p=paths: pt.Views(p).images, count)
            timed(f"cv2.imread, {name}", lambda p=paths: [*map(cv2.imread, p)], count, ours=ours)
    mesh = parts.part_mesh("a")
    turns = pt.Poses(yaw=torch.linspace(-30, 30, 256)).rotation.to(device)
    timed("render, 256 x 256, batch", partial(render, mesh, turns), 256, runs=3)
    timed("render, 256 x 256, one image", partial(render, mesh, turns[:1]), runs=20)
    timed("render, 1920 x 1080", partial(render, mesh, turns[:1], size=LARGE, scale=4.0))


def bilinear(device):
    views = axle.axle(off_grid=True, device=device)
    train, test = views.split("train"), views.split("test")
    model, ridge = pt.Bilinear().to(device), peers.ThumbnailRidge()
    ours = timed("Bilinear.fit, 432 views on a grid", partial(model.fit, train), runs=3)
    timed("kernel ridge, tuned on them", partial(ridge.fit, train), runs=3, ours=ours)
    judge, images = against(test.poses), test.images.to(device)
    times = 64 if images.is_cuda else 1
    batch, truths = images.repeat(times, 1, 1, 1), pt.Poses.cat([test.poses] * times)
    ours = timed("Bilinear, batch", partial(model.predict, batch), len(batch), against(truths))
    timed("kernel ridge, batch", partial(ridge.predict, test.images), len(test), judge, ours=ours)
    array = test.images[:, 0].numpy()
    timed("Bilinear, batch, from NumPy", partial(model.predict, array), len(array), judge)
    large = functional.interpolate(test.images[:20], 1080)
    for name, some in (("one image", test.images), ("one of 1080 x 1080", large)):
        each = {"per": len(some), "judge": against(test.poses[: len(some)])}
        ours = timed(f"Bilinear, {name}", singly(model.predict, some.to(device)), **each)
        timed(f"kernel ridge, {name}", singly(ridge.predict, some[:, None]), **each, ours=ours)

    head = pt.Bilinear.paper().to(device).fit(train).state[0]
    z = torch.cat([head.encode(frames) for frames in views.batches(device=device)]).repeat(4, 1)
    W, B, few = head.lattice.W[0], head.lattice.B[:, 0], z[::40]
    ours = timed("Algorithm II, batch", partial(pt.functional.infer_factors, W, B, z), len(z))
    printed = partial(peers.printed_algorithm_2, W, B, few)
    timed("Algorithm II as printed", printed, len(few), runs=1, ours=ours)
    for count in (432, 4320):
        scattered = axle.axle_at(*axle.random_poses(count, seed=1), device=device)
        timed(
            f"Bilinear.fit, {count} scattered views",
            partial(model.fit, scattered),
            judge=lambda fitted: judge(fitted.predict(images)),
            runs=1,
        )


def localizer(device):
    for name in "abc":
        views = parts.part(name=name, device=device)
        train, test = views.split("train"), views.split("test")
        model = pt.Localizer(channels=["color", "depth"]).to(device)
        fitting = timed(f"({name}) Localizer.fit, 768 views", partial(model.fit, train), runs=3)
        both = (test.images.to(device), test.depth.to(device))
        each = {"per": len(test), "judge": against(test.poses), "runs": 3}
        batch = timed(f"({name}) Localizer, batch", partial(model.predict, *both), **each)
        alone = timed(f"({name}) Localizer, one image", singly(model.predict, *both), **each)
        for (seconds, _, peak), (times, poses, held) in peers.linemod(
            parts.part_mesh(name), [test]
        ):
            report(f"({name}) LINEMOD, 1,296 templates", seconds, peak, ours=fitting)
            for label, ours in (("batch", batch), ("one image", alone)):
                note = against(test.poses)(poses)
                report(f"({name}) LINEMOD, beside our {label}", times, held, len(test), note, ours)


def varied(device):
    """Parts that no constant was chosen on, with highlights, a sensor's noise and a wall."""
    ratios = {"batch": [], "one image": []}
    for part in map(VariedPart.of, range(10, 25)):
        model, test = pt.Localizer().to(device).fit(part.train()), part.test(6)
        both, judge = (
            (test.images.to(device), test.depth.to(device)),
            against(test.poses, part.symmetry),
        )
        calls = (partial(model.predict, *both), singly(model.predict, *both))
        peer = peers.linemod(part.mesh, [test], time_fit=False)
        ours = [
            timed(f"{part.name}, {n}", call, len(test), judge, 3)
            for n, call in zip(ratios, calls, strict=True)
        ]
        for _, (seconds, poses, peak) in peer:
            theirs = report(f"{part.name}, LINEMOD", seconds, peak, len(test), judge(poses))
            for listed, own in zip(ratios.values(), ours, strict=True):
                listed.append((theirs / own, part.name))
    for name, listed in ratios.items():
        if listed:
            median, (worst, which) = statistics.median(ratio for ratio, _ in listed), min(listed)
            print(f"LINEMOD over ours, {name}: median {median:.2f}, worst {worst:.2f} ({which})")


def each_way(name, model, make_call, per=1, judge=None):
    """Time what `make_call` makes of a model: eager, on CUDA as CUDA graphs, and compiled."""
    ways = {"eager": None, "replayed": {"backend": "cudagraphs"}, "compiled": {}}
    if model.device.type != "cuda":
        del ways["replayed"]
    for way, options in ways.items():
        own, started = copy.deepcopy(model), time.perf_counter()
        if options is not None:
            own.compile(**options)
        call = make_call(own)
        call(), call()
        print(f"{name}, {way}: two calls to warm up took {time.perf_counter() - started:.1f} s")
        timed(f"{name}, {way}", call, per, judge, runs=9)


def generated_part(device):
    """A model, its test views, and their images and depth on the `device`."""
    part = VariedPart.of(14)
    model, test = pt.Localizer().to(device).fit(part.train()), part.test(6)
    return model, test, test.images.to(device), test.depth.to(device)


def compiled(device):
    model, test, *both = generated_part(device)
    each = (len(test), against(test.poses))
    each_way("Localizer, one image", model, lambda own: singly(own.predict, *both), *each)


def compiled_batch(device):
    model, test, *both = generated_part(device)
    both, truths = [torch.cat([planes] * 14) for planes in both], pt.Poses.cat([test.poses] * 14)
    each = (len(truths), against(truths))
    each_way("Localizer, batch", model, lambda own: partial(own.predict, *both), *each)


def compiled_clutter(device):
    model, test, *_ = generated_part(device)
    hidden = scenes.occluded(test[:8], scenes.clutter(8, (256, 256), seed=1), 0.2)
    frames, each = scenes.clutter(8, SMALL), (len(hidden), against(hidden.poses))
    frames[..., :256, :256] = hidden.images.where(test.masks[:8, None], frames[..., :256, :256])
    name, frames = "Localizer, a fifth hidden in 640 x 480 clutter", frames.to(device)
    each_way(name, model, lambda own: singly(own.predict, frames), *each)


def compiled_crops(device):
    views = axle.axle(off_grid=True, device=device)
    model, test = pt.Bilinear().to(device).fit(views.split("train")), views.split("test")
    images, truths = test.images.to(device), pt.Poses.cat([test.poses] * 62)
    each = (len(test), against(test.poses))
    each_way("Bilinear, one image", model, lambda own: singly(own.predict, images), *each)
    batch, each = images.repeat(62, 1, 1, 1), (len(truths), against(truths))
    each_way("Bilinear, batch", model, lambda own: partial(own.predict, batch), *each)


def megapixels(device):
    test = parts.sequence("a", 3, 2)[:1]
    model = (
        pt.Localizer(scales=(0.5, 2))
        .to(device)
        .fit(parts.part(train_side=10, test_side=2).split("train"))
    )
    both = widened(test.images, (3000, 4000)), widened(test.depth[:, None], (3000, 4000))[:, 0]
    call = partial(model.predict, *(planes.to(device) for planes in both))
    timed("Localizer, 4000 x 3000, scales 0.5 to 2", call, judge=against(test.poses), runs=1)


def scaling(device):
    test = parts.sequence("a", 3, 2, device=device)
    for side in (51, 16):
        train = pt.Views.cat([parts.sequence("a", n, side, device=device) for n in range(3)])
        model = pt.Localizer().to(device)
        timed(
            f"Localizer.fit, {len(train)} views",
            partial(model.fit, train),
            judge=lambda fitted: against(test.poses)(fitted.predict(test)),
            runs=1,
        )
    sets, times = [], []
    for size in (SMALL, LARGE):
        both = widened(test.images, size), widened(test.depth[:, None], size)[:, 0]
        sets.append(pt.Views(both[0], depth=both[1], **test.poses.columns))
        name, both = f"{size[1]} x {size[0]}", [x.to(device) for x in both]
        call = singly(model.predict, *both)
        times.append(timed(f"Localizer, {name}", call, len(test), against(test.poses), 3))
    found = peers.linemod(parts.part_mesh("a"), sets)
    for views, ours, (_, (seconds, poses, peak)) in zip(sets, times, found, strict=False):
        name, note = f"LINEMOD, {views.images.shape[3]} wide", against(test.poses)(poses)
        report(name, seconds, peak, len(test), note, ours)
    four = [x.unflatten(0, (2, 2)) for x in (test.images, test.depth[:, None])]
    images, depth = (x.permute(2, 0, 3, 1, 4).reshape(-1, 512, 512).to(device) for x in four)
    detect = partial(model.detect, images, depth)
    timed("Localizer.detect, 512 x 512", detect, judge=lambda p: f"{len(p)} of 4", runs=3)


def cad(device):
    mesh = pt.Mesh.join([tabletop.figurine(3), lathe([(-30, 0), (0, 9), (60, 0)], 0.7, 260)])
    camera = pt.Camera([[570, 0, 320], [0, 570, 240], [0, 0, 1]])
    solid, model = trimesh.Trimesh(mesh.vertices, mesh.faces), pt.Localizer().to(device)
    with tempfile.TemporaryDirectory() as name:
        file, saved = Path(name, "part.stl"), Path(name, "model")

        def megabytes(taught):
            taught.save(saved)
            return f"a file of {saved.stat().st_size / 1e6:.1f} MB"

        for least in (10**4, 10**6):
            while len(solid.faces) < least:
                solid = solid.subdivide()
            solid.export(file)
            teach = partial(model.teach_mesh, file, camera, distance=(500, 1000))
            timed(f"teach_mesh, an STL of {len(solid.faces)} faces", teach, judge=megabytes, runs=1)
    for size in (SMALL, LARGE):
        lens = [[570, 0, size[1] / 2], [0, 570, size[0] / 2], [0, 0, 1]]
        call = partial(model.predict, scenes.clutter(1, size).to(device), camera=lens)
        name = f"Localizer, {size[1]} x {size[0]} of clutter alone"
        timed(name, call, judge=lambda poses: f"{int(poses.found.sum())} found", runs=3)


def displacement(device):
    def judge(disparity):
        return f"{100 * ((disparity[:, 9:] - 9).abs() > 2).float().mean():.1f}% off by 2 px"

    for size, runs in (((375, 450), 25), (LARGE, 3)):
        left = scenes.clutter(1, size)
        right, name = left.roll(-9, dims=3), f"{size[1]} x {size[0]}"
        call = partial(pt.functional.displacement, *(x.to(device) / 255 for x in (left, right)))
        timed(f"displacement, {name}", call, 1, lambda got: judge(-got[0][0, 0]), runs)
        call = partial(call, along=(1, 0))
        ours = timed(f"displacement along x, {name}", call, 1, lambda d: judge(-d[0][0, 0]), runs)
        timed(f"SGBM, {name}", partial(peers.sgbm, left[0], right[0]), 1, judge, runs, ours)


def grasp(device):
    views = belt.belt(frames=30, device=device)
    train, test = views.split("train"), views.split("test")
    frames, each = test.images.to(device), {"per": 30, "judge": against(test.poses), "runs": 3}
    for name, make in (("GraspPipeline", pt.GraspPipeline), ("paper", pt.GraspPipeline.paper)):
        model = make(axle.GEOMETRY).to(device)
        timed(f"{name}, fit", partial(model.fit, train), runs=1)
        timed(f"{name}, batch", partial(model.predict, frames), **each)
        timed(f"{name}, one frame", singly(model.predict, frames), **each)
        large = singly(model.predict, widened(frames[:5], LARGE))
        timed(f"{name}, 1920 x 1080", large, 5, against(test.poses[:5]), 3)


def commands(device):
    def python(name, *words, runs=3, per=1, output=None):
        def call():
            if output is not None:
                shutil.rmtree(output, ignore_errors=True)
            subprocess.run([sys.executable, *words], cwd=folder, check=True, capture_output=True)

        timed(name, call, per, runs=runs, of_children=True)

    def command(words, **options):
        whole = ["-m", "posetorch", *words.split(), f"device={device}"]
        python(f"posetorch {words.split(' out=')[0]}", *whole, **options)

    with tempfile.TemporaryDirectory() as name:
        folder, mesh = Path(name), parts.part_mesh("a")
        axle.axle(device=device).write(folder / "axle")
        trimesh.Trimesh(mesh.vertices, mesh.faces).export(folder / "part.ply")
        images = sorted((folder / "axle/images").iterdir())
        shutil.copy(images[0], folder / "one.png")
        (folder / "20000").mkdir()
        for index in range(20000):
            shutil.copy(images[index % len(images)], folder / "20000" / f"{index}.png")
        python("import torch", "-c", "import torch")
        python("import posetorch, with Bilinear", "-c", "from posetorch import Bilinear")
        python("posetorch --help", "-m", "posetorch", "--help")
        command("fit data.path=axle out=m", runs=1)
        command("predict weights=m input=one.png out=p.csv")
        command("predict weights=m input=20000 out=p.csv", runs=1, per=20000)
        command("eval data.path=axle out=run", runs=1, output=folder / "run")
        command("render mesh=part.ply out=views", runs=1, output=folder / "views")


GROUPS = {
    f.__name__: f
    for f in (
        files,
        bilinear,
        localizer,
        varied,
        compiled,
        megapixels,
        scaling,
        cad,
        displacement,
        grasp,
        commands,
    )
}
# On a CPU these compile for many minutes and gain little, so they run only by name.
FOR_CUDA = {f.__name__: f for f in (compiled_batch, compiled_clutter, compiled_crops)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    known = GROUPS | FOR_CUDA
    parser.add_argument("names", nargs="*", help=", ".join(known))
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    if unknown := set(given.names) - set(known):
        parser.error(f"no such group: {', '.join(unknown)}")
    if len(given.names) == 1:
        known[given.names[0]](given.device)
    else:
        for name in given.names or (GROUPS if given.device == "cpu" else known):
            subprocess.run([sys.executable, __file__, name, "--device", given.device], check=True)
