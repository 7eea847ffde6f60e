"""The time of an LM-O frame: `python experiments/lmo_speed.py FOLDER [--before CHECKOUT]`.

FOLDER has lmo/. Given another checkout of posetorch, both take turns on the same frames,
each in a process of its own and with the models that it fits itself.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path


def use(checkout):
    sys.path.insert(0, str(checkout))


@cache
def taught(folder, mesh, device, backend):
    import posetorch as pt

    camera = pt.Camera.read(folder / "camera.json")
    views = pt.render_views(mesh, (0, 90), up="z", camera=camera, distance=1000)
    model = pt.Localizer(scales=(0.7, 2), rolls=(-50, 50)).fit(views).to(device)
    if backend:
        model.compile(backend=backend)
    return model, camera, pt.Views(sorted(folder.glob("test/*/rgb/*"))[::10]).images


def seconds(frame, *what):
    model, camera, images = taught(*what)
    started = time.perf_counter()
    model.predict(images[frame], camera=camera).to("cpu")
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--before", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", nargs="?", const="inductor", metavar="BACKEND")
    given = parser.parse_args()
    lmo, spawn = given.folder / "lmo", multiprocessing.get_context("spawn")
    checkouts = [Path(__file__).parents[1], *filter(None, [given.before])]
    workers = [ProcessPoolExecutor(1, spawn, use, (checkout,)) for checkout in checkouts]
    totals = []
    for mesh in sorted(lmo.glob("models/obj_*.ply")):
        turns = [
            [
                worker.submit(
                    seconds, frame, lmo, mesh, given.device, given.compile and worker is workers[0]
                ).result()
                for worker in workers
            ]
            for frame in 4 * [*range(5)]
        ]
        totals.append([1000 * statistics.median(times) for times in zip(*turns[10:], strict=True)])
        print(mesh.stem, *(f"{median:.0f} ms" for median in totals[-1]), flush=True)
    print("mean", *(f"{statistics.mean(column):.0f} ms" for column in zip(*totals, strict=True)))
