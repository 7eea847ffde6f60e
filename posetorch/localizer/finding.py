"""Which guesses each frame gets: one where the part is plain to see, or else hundreds."""

from collections.abc import Callable

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.localizer.correlation import Correlation
from posetorch.localizer.exhaustive import search_grid
from posetorch.localizer.maps import Guesses
from posetorch.localizer.refining import finish, refine, settle
from posetorch.localizer.search import Search

_CERTAIN = 0.9  # A search that fits this well is not followed by a longer one.
_HOPEFUL = 0.75  # After a glance that fits worse, a few more peaks would not do either.
_RIVAL = 0.9  # A quite different pose that correlates this nearly as well must be tried too.
_PEAKS, _REGIONS, _FINALISTS = 320, 8, 6
_MOST_INSTANCES = 100


def _correlation(search: Search) -> Correlation:
    part = search.part
    assert part.templates is not None
    return Correlation(part.extractor, part.templates, search.maps[0], search.scales)


def _window(search: Search) -> tuple[float, float, float, float]:
    """The least x and y at which the part's middle may be, and the greatest."""
    if search.box is None:
        height, width = search.maps[0].size
        inset = search.part.radius * search.scales[0] / 4
        return inset, inset, width - 1 - inset, height - 1 - inset
    x, y, width, height = search.box.tolist()
    reach = 0.25 * max(width, height) + search.part.levels[0].cell * search.scales[-1]
    x, y = x + width / 2, y + height / 2
    return x - reach, y - reach, x + reach, y + reach


def _glance(
    search: Search, correlation: Correlation, allowed: Tensor | None = None
) -> tuple[Guesses, Tensor, Tensor, Tensor]:
    """(n, 1) from the one best peak; its score and fit; and whether that settles it."""
    guesses, rival = correlation.peak(allowed)
    for level in range(len(search.maps)):
        guesses, settled, match = settle(search, level, guesses, 5, boost=1.15)
    score, fit = search.score(guesses, match)
    if (rough := fit < _CERTAIN).any():  # It may have been the last steps that made it fit.
        exact_score, exact_fit = search.score(guesses)
        score, fit = exact_score.where(rough, score), exact_fit.where(rough, fit)
    # Colours alone fit well at false tilts too.
    directed = any(plane.spin for plane in search.part.counted.extractor.planes)
    return guesses, score, fit, settled & (rival < _RIVAL) & (fit >= _CERTAIN) & directed


def _quick(search: Search, correlation: Correlation) -> Guesses:
    """(n, 1) from a few peaks."""
    guesses = refine(search, 0, search.best(0, correlation.propose(24, 3, 3), 3), 4)
    return finish(search, search.best(0, guesses, 1), 6)


def _around(search: Search, correlation: Correlation, guesses: Guesses, allowed: Tensor) -> Tensor:
    """(h, P) the `allowed` places near each of one frame's `guesses`."""
    pose = guesses.pose[0]
    away = torch.cdist(pose[:, :2], correlation.places[:, :2])
    return allowed & (away < 0.4 * search.part.radius * pose[:, 5:].exp())


def _survey(search: Search, correlation: Correlation, count: int, allowed: Tensor) -> Guesses:
    """(1, about `count`) in one frame: the best of hundreds of peaks.

    Most come in equal shares from a few regions, so that one distractor cannot take all.
    """
    peaks = correlation.propose(8192, _PEAKS, 1, allowed, apart=True)
    merit = search.merit(0, peaks)
    lateness = (torch.arange(merit.shape[1]).to(merit) + 4).log()
    leaders = search.ranked(peaks, merit - lateness, min(_REGIONS, count), apart=0.7)
    regions = _around(search, correlation, leaders, allowed)
    share = max(1, 3 * count // (4 * len(regions)))
    local = correlation.propose(256, 2 * share, 3, regions).joined(leaders.grouped(len(regions)))
    local = search.ranked(local, search.merit(0, local.grouped(1)).view(len(regions), -1), share)
    return local.grouped(1).joined(search.ranked(peaks, merit, max(1, count // 4)))


def _restarts(guesses: Guesses) -> Guesses:
    """The first guess with its tilt mirrored or moved, since that is what misleads."""
    moves = ((0, 0), (12, 0), (-12, 0), (0, 12), (0, -12))
    first = guesses.split(1)[0].repeated(len(moves))
    pose = first.pose + constants.like(first.pose, *((0, 0, 0, *move, 0) for move in moves))
    pose[:, 0, 3:5] *= -1
    return first.at(pose)


def _thorough(search: Search, contrasted: Correlation, starts: int, allowed: Tensor) -> Guesses:
    """(1, 1) in one frame, among the `allowed` (P,) places: first where, then at what angles."""
    surveyed = None
    if search.box is None:
        surveyed = refine(search, 0, _survey(search, contrasted, starts, allowed), 4)
        surveyed = search.best(-1, surveyed, 4)
        allowed = _around(search, contrasted, surveyed.split(2)[0], allowed).any(dim=0)
    peaks = contrasted.propose(1024, max(64, starts), 3, allowed)
    guesses = refine(search, 0, search.best(0, peaks, starts), 4)
    guesses = search.best(-1, guesses.joined(surveyed) if surveyed else guesses, _FINALISTS)
    guesses = guesses.joined(refine(search, 0, _restarts(guesses), 4))
    return refine(search, -1, search.best(-1, finish(search, guesses, 3), 1), 4)


def best_instance(search: Search, starts: int) -> tuple[Guesses, Tensor]:
    """Each frame's best guess (n, 1), and its score (n, 1)."""
    part = search.part.counted
    if part.templates is None:
        ranges = (_window(search), search.rolls or (-180, 180), search.scales)
        best = search_grid(part.extractor, part.levels[0], part.charts, search.maps[0], *ranges)
        best = finish(search, refine(search, 0, best, 8), 8)
        return best, search.score(best)[0]
    correlation = _correlation(search)
    if search.box is not None:
        places = correlation.places[:, :2]
        low, high = places.new_tensor(_window(search)).view(2, 2)
        inside = ((places >= low) & (places <= high)).all(dim=1)
        best = _thorough(search, correlation.contrasted(), starts, inside)
        return best, search.score(best)[0]
    best, score, fit, certain = _glance(search, correlation)
    if certain.all():
        return best, score

    def again(rows: Tensor, find: Callable[[Search, Correlation], Guesses]) -> None:
        some = search.select(rows)
        better = find(some, correlation.select(rows))
        best.pose[rows], best.chart[rows] = better.pose, better.chart
        score[rows], fit[rows] = some.score(better)

    if len(rows := ((fit > _HOPEFUL) & ~certain).nonzero()[:, 0]):
        again(rows, _quick)
    anywhere = torch.ones_like(correlation.places[:, 0], dtype=torch.bool)
    for row in (fit[:, 0] < _CERTAIN).nonzero():
        again(row, lambda one, peaks: _thorough(one, peaks.contrasted(), starts, anywhere))
    return best, score


def every_instance(search: Search, starts: int, least: float) -> list[tuple[Guesses, Tensor]]:
    """One frame's best guess, then the best away from it, until two score under `least`."""
    correlation = _correlation(search)
    contrasted, plain = correlation.contrasted(), True
    allowed = torch.ones_like(correlation.places[:, 0], dtype=torch.bool)
    instances: list[tuple[Guesses, Tensor]] = []
    taken, misses = None, 0
    while misses < 2 and len(instances) < _MOST_INSTANCES and allowed.any():
        if plain:  # Glances serve until the first that is in doubt.
            guess, score, _, certain = _glance(search, correlation, allowed)
            plain = bool(certain)
        if not plain:
            guess = _thorough(search, contrasted, starts, allowed)
            score = search.score(guess)[0]
        is_new = taken is None or search.overlap(taken, guess) < 0.5
        if is_new:
            instances.append((guess, score))
        if is_new and score >= max(least, 0.4):
            taken = guess if taken is None else taken.joined(guess)
        else:
            misses += 1
        pose = guess.pose[0, 0]
        away = (correlation.places[:, :2] - pose[:2]).norm(dim=1)
        allowed &= away > 0.45 * search.part.radius * pose[5].exp()
    return instances
