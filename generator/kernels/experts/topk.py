"""Each token's k best experts with their weights, and the gradient of its logits.

A warp takes a token, and lane j % 32 its choice j. There are only warp barriers.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from ...spaces.routing import RoutingGeometry, ScoreArgs, TopKArgs
from ..common import ptx
from ..common.flow import Registers, either, loop, select, when
from ..common.target import start_next, wait_for_previous
from .lanes import WARP, lane_index, summed, warp_in_grid
from .matrix import Matrix, Place, is_below
from .scores import Scores
from .selection import Selection


@cute.kernel
def forward(args: TopKArgs, g: Constexpr) -> None:
    """index[t] = the columns of the k best logits; out[t, j] = scale * score * share."""
    ptx.keep(*args)
    route(g, args)


@cute.kernel
def backward(args: ScoreArgs, g: Constexpr) -> None:
    """out[t, c] = slope * share * (d - mean), where d = scale * d_weights for a chosen column.

    `mean` is the sum of d * score * share over the choices, or 0 if the scores are not normalised.
    Other columns have a d of 0, and a gradient only under a softmax over all. The whole row is
    written first, and after a warp barrier the chosen columns again.
    """
    ptx.keep(*args)
    route_backward(g, args)


class Choice(NamedTuple):
    place: Place
    """Among the token's choices."""
    expert: Place
    """Among its logits."""
    logit: Float32


def route(g: RoutingGeometry, args: TopKArgs) -> None:
    warp = ptx.warp_index()
    token, selection = cute.arch.block_idx()[0] * args.warps + warp, Selection(g, args, warp)

    def choice(j: Int32) -> Choice:
        expert = Place(token, selection.chosen(j), j < args.k)
        return Choice(Place(token, j, j < args.k), expert, Matrix(args, "logits").read(expert))

    wait_for_previous()
    start_next()
    with when((warp < args.warps) & (token < args.token_count)):
        selection.load(token)
        with when(args.groups > 1):
            selection.keep_best_groups()
        selection.choose()

        first, later = choice(lane_index()), (lane_index() + WARP, args.k, WARP)
        scores = Scores(g, args, token, first.logit)
        total = Registers(select(first.place.wanted, scores.of(first.logit), 0.0))
        for j in loop(*later):
            total.add(scores.of(choice(j).logit))
        factor = args.scale * scores.share(*total.get())

        def write(x: Choice) -> None:
            Matrix(args, "out").write(x.place, [factor * scores.of(x.logit)])
            Matrix(args, "index").write_index(x.place, x.expert.col)

        write(first)
        for j in loop(*later):
            write(choice(j))


def route_backward(g: RoutingGeometry, args: ScoreArgs) -> None:
    token, logits, out = warp_in_grid(g), Matrix(args, "logits"), Matrix(args, "out")
    d_weights, later = Matrix(args, "d_weights"), (lane_index() + WARP, args.k, WARP)

    def choice(j: Int32) -> tuple[Choice, Float32]:
        """With its d."""
        place = Place(token, j, j < args.k)
        held = d_weights.load([place])
        (col,) = Matrix(args, "index").read_integers([place], may_be_int64=True)
        expert = Place(token, col, is_below(col, args.experts))
        logit = logits.read(expert._replace(wanted=expert.wanted & logits.is_present))
        return Choice(place, expert, logit), args.scale * d_weights.floats(held)[0]

    wait_for_previous()
    start_next()
    with when(token < args.token_count):
        first, first_d = choice(lane_index())
        scores, sums = Scores(g, args, token, first.logit), Registers(0.0, 0.0)

        def add(x: Choice, d: Float32) -> None:
            score = select(x.expert.wanted, scores.of(x.logit), 0.0)
            sums.add(score, d * score)

        add(first, first_d)
        for j in loop(*later):
            add(*choice(j))
        chosen, weighted = sums.get()
        share = scores.share(chosen)
        mean = select(scores.is_normalised, share * summed(weighted), 0.0)

        def write_softmax_row() -> None:
            for place, score in scores.of_row():
                out.write(place, [-share * mean * score])

        def write_zeros() -> None:
            for col in loop(lane_index(), args.experts, WARP):
                out.write(Place(token, col), [Float32(0)])

        def write(x: Choice, d: Float32) -> None:
            out.write(x.expert, [scores.slope(scores.of(x.logit)) * share * (d - mean)])

        either(scores.is_over_all, write_softmax_row, write_zeros)
        cute.arch.sync_warp()
        write(first, first_d)
        for j in loop(*later):
            write(*choice(j))
