"""What the pixels alone say about a jigsaw: where it is cut, and which pieces fit together."""

import math
from itertools import combinations, product

import numpy as np

from vabs_fast.errors import InputError
from vabs_fast.puzzles.puzzle import GridShape

MAX_PIECES = 8  # The limit applies to each side.
_MOST_SAMPLES = 512  # A longer line of pixels is subsampled.
_INSETS = (1, 2, 3, 5, 8)  # Edges are compared this many pixels in, since the outermost may be damaged.
_ASSEMBLIES = 2048  # This is the width of the beam that assembles the pieces.
_PLAIN = 12  # An edge of one colour may vary by this many grey levels, which leaves room for JPEG.
_FRAME_COST = 0.5  # This is added for each edge of the photo's frame that an order puts inside the photo.


def find_cuts(pixels: np.ndarray) -> GridShape:
    down, across = _compute_cut_strengths(pixels), _compute_cut_strengths(pixels.swapaxes(0, 1))
    # Square grids are the commonest, so they get a bonus.
    scores = {(r, c): down[r] + across[c] + (0.75 if r == c else 0) for r, c in product(down, across)}
    shape = max(scores, key=scores.__getitem__, default=None)
    if shape is None or down[shape[0]] + across[shape[1]] <= 0:
        raise InputError("cannot see where this image is cut into pieces: give its grid")
    return shape


def _compute_cut_strengths(pixels: np.ndarray) -> dict[int, float]:
    """Scores each possible number of rows by how far its borders stand out from the lines near them."""
    height, lines = len(pixels), pixels[:, :: math.ceil(pixels.shape[1] / _MOST_SAMPLES)]

    def measure_seam(y: int) -> float:
        jumps = np.abs(np.diff(lines[y - 10 : y + 10].astype(np.float32), axis=0)).sum(2)
        profile = np.log(jumps + 6).mean(1)
        return float(min(1.0, profile[5:14].max() - np.median(profile)) - 0.4)

    return {
        rows: sum(measure_seam(k * (height // rows)) for k in range(1, rows))
        for rows in range(2, min(MAX_PIECES, height // 12) + 1)
    }


class Seams:
    """An order is the 0-based piece at each position. Its cost is a sum of logs over its seams."""

    def __init__(self, pixels: np.ndarray, shape: GridShape) -> None:
        self._shape = rows, columns = shape
        height, width = len(pixels) // rows, pixels.shape[1] // columns
        if min(height, width) < 6:
            raise InputError(f"the image is too small for a {rows}x{columns} grid")
        pieces = [
            pixels[r * height : (r + 1) * height, c * width : (c + 1) * width] for r, c in np.ndindex(shape)
        ]
        # Ruled lines, resizing and JPEG spoil a piece's edge, so look where the matches are clearest.
        tried = [
            np.stack(
                [
                    _compute_costs(pieces, inset),
                    _compute_costs([piece.swapaxes(0, 1) for piece in pieces], inset),
                ]
            )
            for inset in _INSETS
            if 2 * inset + 4 <= min(height, width)
        ]
        below, beside = map(_subtract_second_best, max(tried, key=_compute_match_margin))
        top, bottom, left, right = _FRAME_COST * _detect_frame_edges(pieces, shape)
        self._below, self._beside = below + bottom[:, None] + top, beside + right[:, None] + left

    def compute_costs(self, orders: np.ndarray) -> np.ndarray:
        grids = orders.reshape(-1, *self._shape)
        below, beside = (
            self._below[grids[:, :-1], grids[:, 1:]],
            self._beside[grids[..., :-1], grids[..., 1:]],
        )
        return below.sum((1, 2)) + beside.sum((1, 2))

    def _select_best(self, orders: np.ndarray, count: int) -> np.ndarray:
        orders = np.unique(orders, axis=0)
        return orders[self.compute_costs(orders).argsort(kind="stable")[:count]]

    def assemble(self, count: int) -> np.ndarray:
        """Returns the best orders, built piece by piece from two opposite corners and then improved."""
        built = [
            _assemble_from_corner(self._below, self._beside, self._shape[1]),
            _assemble_from_corner(self._below.T, self._beside.T, self._shape[1])[:, ::-1],
        ]
        orders = np.concatenate([orders[:count] for orders in built])
        while True:
            better = self._select_best(np.concatenate([orders, *map(self._list_changes, orders)]), 2 * count)
            if self.compute_costs(better[0]) >= self.compute_costs(orders).min():
                return better[:count]
            orders = better

    def list_neighbours(self, order: np.ndarray, count: int) -> np.ndarray:
        return self._select_best(self._list_changes(order), count)

    def _list_changes(self, order: np.ndarray) -> np.ndarray:
        """Returns every order that one swap of two pieces, or one roll of some rows or columns, makes."""
        first, second = np.triu_indices(len(order), 1)
        swaps, each = np.tile(order, (len(first), 1)), np.arange(len(first))
        swaps[each, first], swaps[each, second] = order[second], order[first]
        rolls = []
        for flip in (False, True):
            grid = order.reshape(self._shape).T if flip else order.reshape(self._shape)
            for (top, bottom), shift in product(
                combinations(range(len(grid) + 1), 2), range(1, grid.shape[1])
            ):
                rolled = grid.copy()
                rolled[top:bottom] = grid[top:bottom, np.arange(grid.shape[1]) - shift]
                rolls.append((rolled.T if flip else rolled).ravel())
        return np.concatenate([swaps, rolls])


def _compute_costs(pieces: list[np.ndarray], inset: int) -> np.ndarray:
    """Entry [i, j] says how badly piece j fits under piece i, given the gradients at their edges."""
    along = slice(inset, pieces[0].shape[1] - inset, math.ceil(pieces[0].shape[1] / _MOST_SAMPLES))
    rows = [inset, inset + 1, -2 - inset, -1 - inset]
    top, inside_top, inside_bottom, bottom = np.stack([p[rows, along] for p in pieces], 1).astype(np.float32)
    jumps = top[None] - bottom[:, None]
    total = (
        _compute_mahalanobis(jumps, bottom - inside_bottom)
        + _compute_mahalanobis(-jumps.swapaxes(0, 1), top - inside_top).T
    )
    costs = np.log(total + 0.05)
    np.fill_diagonal(costs, costs.max() + 1)
    return costs


def _compute_mahalanobis(jumps: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Returns the mean Mahalanobis distance of the colour jumps across a seam from the piece's gradients."""
    mean = gradients.mean(1, keepdims=True)
    spread = (gradients - mean).swapaxes(1, 2) @ (gradients - mean) / gradients.shape[1] + np.eye(3)
    whitened = (jumps - mean[:, None]) @ np.linalg.cholesky(np.linalg.inv(spread))[:, None].astype(np.float32)
    return np.sqrt(np.einsum("ijkc,ijkc->ijk", whitened, whitened)).mean(2)


def _compute_match_margin(costs: np.ndarray) -> float:
    """Returns the mean margin between an edge's best match and its second best."""
    return float(np.diff(np.sort(costs)[..., :2]).mean())


def _subtract_second_best(costs: np.ndarray) -> np.ndarray:
    """Subtracts each edge's second-best cost, since plain sky or a frame fits well anywhere."""
    return costs - (np.sort(costs, 1)[:, 1:2] + np.sort(costs, 0)[1:2]) / 2


def _detect_frame_edges(pieces: list[np.ndarray], shape: GridShape) -> np.ndarray:
    """Marks the edges of one plain colour, as (side, piece), if enough of them go all round the photo."""
    edges = [[edge[4:-4] for edge in (piece[2], piece[-3], piece[:, 2], piece[:, -3])] for piece in pieces]
    colours = np.array([[edge.mean(0) for edge in sides] for sides in edges]).swapaxes(0, 1)
    spreads = np.array([[edge.std(0).mean() for edge in sides] for sides in edges]).T
    plain, needed = spreads < _PLAIN, np.repeat(shape[::-1], 2)
    frames = (plain & (np.abs(colours - colour).mean(2) < _PLAIN) for colour in colours[plain])
    return next((frame for frame in frames if (frame.sum(1) >= needed).all()), np.zeros_like(plain))


def _assemble_from_corner(below: np.ndarray, beside: np.ndarray, columns: int) -> np.ndarray:
    """Fills the positions in reading order by beam search, and returns the orders, best first."""
    count = len(below)
    orders, totals, used = np.empty((1, 0), np.int64), np.zeros(1), np.zeros((1, count), bool)
    for position in range(count):
        costs = totals[:, None] + np.where(used, np.inf, 0)
        if position % columns:
            costs += beside[orders[:, -1]]
        if position >= columns:
            costs += below[orders[:, -columns]]
        keep = min(_ASSEMBLIES, len(orders) * (count - position))
        chosen = costs.argpartition(keep - 1, axis=None)[:keep]
        parents, pieces = np.divmod(chosen, count)
        orders, totals, used = np.column_stack([orders[parents], pieces]), costs.flat[chosen], used[parents]
        used[np.arange(keep), pieces] = True
    return orders[totals.argsort(kind="stable")]
