"""Chooses which tile settings to time next. It knows settings only by their fields, rules and leads."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from swiglu_kit.tiles import Shape, Tiles

Move = tuple[tuple[str, int], ...]  # fields, and by how many of its choices each goes up


class Search:
    """The kind's leads, and then a climb from the best so far: moves that have paid come first.

    Any number of candidates may be out at once. Settings that break a rule, or that are the same as others once fitted
    to the shape, are never proposed.
    """

    def __init__(self, start: Tiles, shape: Shape, itemsize: int, gain: float = 0.002) -> None:
        self.shape, self.itemsize = shape, itemsize
        self.best, self.best_us = start, math.inf
        self.times: dict[Tiles, float] = {}  # infinite for a crash
        self.pruned: set[Tiles] = set()
        self._gain = gain
        self._choices = {f.name: f.metadata["choices"] for f in dataclasses.fields(start) if f.metadata.get("choices")}
        self._seen = {self.fitted(start)}
        self._leads = list(range(len(start.leads(shape, itemsize))))
        self._made_by: dict[Tiles, tuple[Move, float]] = {}
        self._worth: dict[tuple[str, int], float] = {}  # the gain that a step last gave, as a logarithm

    def fitted(self, tiles: Tiles) -> Tiles:
        return tiles.fitted(self.shape, self.itemsize)

    def propose(self) -> Tiles | None:
        """The next settings to time, or None while nothing near the best is untried."""
        while self._leads:
            if lead := self._admit(self.best.leads(self.shape, self.itemsize)[self._leads.pop(0)]):
                return lead
        for move in sorted(self._moves(), key=self._promise, reverse=True):
            if (moved := self._moved(move)) and (candidate := self._admit(moved)):
                self._made_by[candidate] = move, self.best_us
                return candidate
        return None

    def report(self, tiles: Tiles, time_us: float) -> None:
        self.times[tiles] = time_us
        move, before_us = self._made_by.get(tiles, ((), math.inf))
        if len(move) == 1 and before_us < math.inf:
            (name, step), worth = move[0], max(math.log(before_us / time_us), -1.0) if time_us < math.inf else -1.0
            self._worth[name, step] = worth
            if worth > self._gain:
                self._worth[name, -step] = -worth
        if time_us < self.best_us * (1 - self._gain):
            self.best, self.best_us = tiles, time_us

    def ranked(self) -> list[Tiles]:
        return sorted((t for t, time_us in self.times.items() if time_us < math.inf), key=self.times.__getitem__)

    def _admit(self, tiles: Tiles) -> Tiles | None:
        fitted = self.fitted(tiles)
        if fitted in self._seen:
            return None
        if fitted.broken_rule(self.itemsize):
            self.pruned.add(fitted)
            return None
        self._seen.add(fitted)
        # Steps are best taken from the values in effect, but fixed settings stay as declared for other shapes' sake.
        in_effect = dataclasses.replace(tiles, **{name: getattr(fitted, name) for name in self._choices})
        return in_effect if self.fitted(in_effect) == fitted else tiles

    def _moves(self) -> Iterator[Move]:
        steps = [(name, step) for step in (1, -1) for name in self._choices]
        yield from ((step,) for step in steps)
        yield from (((name, 2 * step),) for name, step in steps)
        yield from (pair for pair in itertools.combinations(steps, 2) if pair[0][0] != pair[1][0])

    def _promise(self, move: Move) -> float:
        """Single steps that paid or are untried; then joint ones, led by those that a rule allows only together."""
        if len(move) == 1:
            name, step = move[0]
            if abs(step) == 1:
                return self._worth.get((name, step), 0.02) + 0.01
            return self._worth.get((name, step), self._worth.get((name, step // 2), 0.0) - 0.02)
        blocked = [step for step in move if (alone := self._moved((step,))) and self._broken(alone)]
        if blocked:
            return -0.01 + sum(self._worth.get(step, 0.0) for step in move) / 8
        return -0.03 + sum(self._worth.get(step, 0.0) for step in move) / 2

    def _broken(self, tiles: Tiles) -> bool:
        return self.fitted(tiles).broken_rule(self.itemsize) is not None

    def _moved(self, move: Move) -> Tiles | None:
        changes: dict[str, Any] = {}
        for name, step in move:
            # A value that someone typed may lie between the choices.
            value = getattr(self.best, name)
            ladder = self._choices[name] if value in self._choices[name] else sorted({*self._choices[name], value})
            index = ladder.index(value) + step
            if not 0 <= index < len(ladder):
                return None
            changes[name] = ladder[index]
        return dataclasses.replace(self.best, **changes)
