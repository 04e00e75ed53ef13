"""Where a request can resume, and which window pages and states are worth keeping for that."""

import math
from collections.abc import Iterator

from kvjax.prefix.nodes import Node, Track
from kvjax.prefix.radix import KEPT, SPARE, Lane, RadixTree

Run = tuple[int, int]


def reusable_end(tree: RadixTree, node: Node) -> tuple[int, int | None]:
    """The last column up to `node.end` at which every track holds all that it still needs.

    Also returns the track that cut the most off `node.end`, if any did.
    """
    runs = {
        t: resident_runs(node, t)
        for lane in tree.lanes
        for t in lane.tracks
        if tree.tracks[t].retention.kind != "encoder"
    }
    end, culprit = node.end, None
    while runs:
        shortest, t = min((_last_fit(tree.tracks[t], runs[t], end), t) for t in runs)
        if shortest == end:
            break
        end, culprit = shortest, t if culprit is None else culprit
    return end, culprit


def resident_runs(node: Node, t: int) -> list[Run]:
    """The unbroken runs of columns that track `t` has on the path to `node`, last first."""
    runs: list[Run] = []
    for ancestor in node.ancestry():
        if count := len(ancestor.pages[t]):
            end = runs.pop()[1] if runs and runs[-1][0] == ancestor.end else ancestor.end
            runs.append((ancestor.end - count, end))
    return runs


def _last_fit(track: Track, runs: list[Run], limit: int) -> int:
    # At the start of a chunk, or with a window of one token, no earlier page is needed.
    fallback = 0
    if track.first_column(limit) == limit:
        return limit
    if track.retention.kind == "chunked":
        stride = math.lcm(track.retention.num_tokens, track.page_size) // track.page_size
        fallback = limit - limit % stride
    for start, end in runs:
        end = min(end, limit)
        if start < end and start <= track.first_column(end):
            return max(end, fallback)
    return fallback


def keep(tree: RadixTree, node: Node) -> None:
    """Rank what is needed to resume at `node.end` behind all spare pages."""
    for lane in tree.lanes:
        for needed in _needed_nodes(tree, lane, node):
            needed.last_used = tree.clock
            lane.queue.put(needed, (KEPT, tree.policy.rank(needed)))


def supersede(tree: RadixTree, node: Node) -> None:
    """Undo `keep`, since the conversation that ended at `node` has gone on."""
    branch = next((above for above in node.ancestry() if above.is_junction), None)
    for lane in tree.lanes:
        for needed in _needed_nodes(tree, lane, node):
            if needed.end > (branch.end if branch else 0):
                lane.queue.put(needed, (SPARE, tree.clock))


def _needed_nodes(tree: RadixTree, lane: Lane, node: Node) -> Iterator[Node]:
    """The nodes with the lane's pages for resuming at `node.end`, split from any others."""
    tracks = [t for t in lane.tracks if tree.tracks[t].retention.kind != "encoder"]
    first = min((tree.tracks[t].first_column(node.end) for t in tracks), default=node.end)
    for ancestor in node.ancestry():
        if ancestor.end <= first:
            return
        resident = max(len(ancestor.pages[t]) for t in tracks)
        if ancestor.end - resident < first:
            tree.split(ancestor, first)
        if resident:
            yield ancestor


def keep_encoder(tree: RadixTree, root: Node) -> None:
    """Rank the encoder pages of a namespace as just used."""
    root.last_used = tree.clock
    for lane in tree.lanes:
        if tree.has_pages(root, lane):
            lane.queue.put(root, (KEPT, tree.policy.rank(root)))
