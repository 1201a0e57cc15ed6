"""From the logits of a token's chosen experts to their weights. One warp takes the token."""

from collections.abc import Iterator

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from quack_aot.core.routing import RENORMALISING_EPS, SCORINGS

from ...spaces.routing import RoutingGeometry, ScoreArgs
from ..common.floats import exp, reciprocal
from ..common.flow import Registers, either, loop, select
from .lanes import WARP, lane_index, summed
from .matrix import Matrix, Place


def scores_by(args: ScoreArgs, scoring: str) -> Boolean:
    return args.scoring == SCORINGS.index(scoring)


def sigmoid(x: Float32) -> Float32:
    return reciprocal(1.0 + exp(-x))


def lanes_places(g: RoutingGeometry, args: ScoreArgs, token: Int32, first: Int32) -> list[Place]:
    """A lane's batch of the token's columns, when the warp's batch starts at `first`."""
    cols = (first + lane_index() + WARP * i for i in range(g.batch))
    return [Place(token, x, x < args.experts) for x in cols]


def batches(g: RoutingGeometry, args: ScoreArgs) -> Iterator[Int32]:
    """The first column of each of the warp's batches."""
    return iter([Int32(0)]) if g.is_narrow else loop(0, args.experts, WARP * g.batch)


class Scores:
    """A weight is scale * score * share. A softmax's score is exp(logit - the greatest logit)."""

    def __init__(self, g: RoutingGeometry, args: ScoreArgs, token: Int32, logit: Float32) -> None:
        """`logit` is that of the lane's first choice, so with a softmax lane 0 has the greatest."""
        self.g, self.args, self.token = g, args, token
        self.greatest = cute.arch.shuffle_sync(logit, 0)
        self.is_softmax, self.is_sigmoid = scores_by(args, "softmax"), scores_by(args, "sigmoid")
        self.is_over_all = self.is_softmax & (args.renormalise == 0)
        self.is_normalised = self.is_softmax | (args.renormalise != 0)

    def of(self, logit: Float32) -> Float32:
        other = select(self.is_sigmoid, sigmoid(logit), logit)
        return select(self.is_softmax, exp(logit - self.greatest), other)

    def slope(self, score: Float32) -> Float32:
        """A score's derivative by its logit."""
        return select(self.is_softmax, score, select(self.is_sigmoid, score * (1.0 - score), 1.0))

    def of_row(self) -> Iterator[tuple[Place, Float32]]:
        """This lane's share of all of a softmax's scores."""
        logits = Matrix(self.args, "logits")
        for first in batches(self.g, self.args):
            places = lanes_places(self.g, self.args, self.token, first)
            for place, logit in zip(places, logits.floats(logits.load(places)), strict=True):
                yield place, select(place.wanted, exp(logit - self.greatest), 0.0)

    def share(self, chosen: Float32) -> Float32:
        """`chosen` is the sum of the scores of this lane's choices."""

        def whole_row() -> list[Float32]:
            total = Registers(0.0)
            for _, score in self.of_row():
                total.add(score)
            return total.get()

        (part,) = either(self.is_over_all, whole_row, lambda: [chosen], [Float32])
        return select(self.is_normalised, reciprocal(summed(part) + RENORMALISING_EPS), 1.0)
