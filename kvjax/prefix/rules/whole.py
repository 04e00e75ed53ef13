"""The rules whose pages are lent as a whole: a recurrent state, and an encoder's output."""

import itertools
from array import array
from typing import Any

import numpy as np

from kvjax.allocators.free_list import Pages
from kvjax.planning.retention import Length
from kvjax.prefix.nodes import NEVER, NO_PAGES, Node
from kvjax.prefix.rules.base import Holding, TableRule, Write
from kvjax.prefix.rules.partial import PartialRule


class WholeRule(PartialRule):
    """A sequence owns all of its pages, or borrows all of them from one node."""

    def share(self, held: Holding, node: Node) -> Holding:
        return self._borrow_from(held.lender) if held.lender else Holding(NO_PAGES)

    def owned(self, held: Holding, node: Node) -> Pages:
        pages = NO_PAGES if held.lender else held.pages
        return pages if held.saved is None or held.saved is pages else pages + held.saved

    def release(self, held: Holding, node: Node) -> None:
        self.give(self.owned(held, node))
        self.stop_borrowing(held)

    def lend_from(self, node: Node, held: Holding) -> None:
        """Give the sequence's own pages to a node that has none, and borrow them back."""
        self.add(node, held.pages)
        self.pin(node, self.first_cached(node))
        held.lender = node

    def stop_borrowing(self, held: Holding) -> None:
        if held.lender is not None:
            self.move_pin(held.lender, self.first_cached(held.lender))
            held.lender = None

    def evict(self, node: Node, num_pages: int) -> None:
        super().evict(node, len(node.pages[self.index]))

    def _borrow_from(self, node: Node) -> Holding:
        if not (pages := node.pages[self.index]):
            return Holding(NO_PAGES)
        self.pin(node, self.first_cached(node))
        return Holding(pages, lender=node)


class StateRule(WholeRule):
    """A step reads the state from one slot and writes it to another, or in place.

    A hit, a fork, a checkpoint and an accepted draft are all a choice of slot, so a state is never
    copied separately.
    """

    def first_column(self, end: Length) -> Length:
        return end - (end > 0)

    def columns_in_step(self, kept: np.ndarray, ends: np.ndarray, encoder_len: int) -> Any:
        return 1

    def columns_at(self, length: int, encoder_len: int) -> range:
        return range(1)

    def borrow(self, node: Node, root: Node) -> Holding:
        return self._borrow_from(node)

    def receive(self, held: Holding, node: Node, columns: range, pages: Pages, root: Node) -> None:
        self.replace(held, pages)

    # Steps.

    @staticmethod
    def is_shared(held: Holding) -> bool:
        """Whether the sequence's state is also a node's, or saved for one."""
        return held.lender is not None or held.saved is held.pages

    def is_writable(self, held: Holding) -> bool:
        """Whether the sequence has a state that nobody else needs."""
        return bool(held.pages) and not self.is_shared(held)

    def num_wanted(self, held: Holding, write: Write) -> int:
        is_in_place = self.is_writable(held) or (
            held.lender is not None and held.lender is write.taken_over
        )
        return (write.num_drafts + (not is_in_place)) * self.width

    def targets(self, held: Holding, write: Write, fresh: Pages) -> Pages:
        """The slots for the state after the sequence's tokens, and then after each draft."""
        return fresh if len(fresh) > write.num_drafts * self.width else held.pages + fresh

    def commit(self, held: Holding, write: Write, fresh: Pages, root: Node) -> None:
        targets, width = self.targets(held, write, fresh), self.width
        if targets is not fresh:
            held.pages = NO_PAGES  # Written in place, so the first target is the old state's slot.
        states = [targets[at : at + width] for at in range(0, len(targets), width)]
        self.replace(held, states[write.final_state])
        if write.saved_state is not None:
            self.drop_saved(held)
            held.saved = states[write.saved_state]
        for state in states:
            if state is not held.pages and state is not held.saved:
                self.give(state)

    def take_over(self, held: Holding, node: Node) -> None:
        """Make the sequence the owner of a private node's state, which nobody else borrows."""
        if held.lender is node:
            self.stop_borrowing(held)
            self.detach(node, self.width)

    def replace(self, held: Holding, pages: Pages) -> None:
        """Go on from the state in these slots, and let go of the old one."""
        if self.is_writable(held):
            self.give(held.pages)
        self.stop_borrowing(held)
        held.pages = pages

    # Checkpoints.

    def save(self, held: Holding) -> None:
        """Keep the current state as a checkpoint, unless it is a node's already."""
        self.drop_saved(held)
        if held.lender is None:
            held.saved = held.pages

    def move_on(self, holdings: list[Holding], fresh: Pages, saves: list[bool]) -> None:
        """Each of these goes on in fresh slots. If it `saves`, its old state is its checkpoint."""
        width, older = self.width, array("i")
        for start, held, is_saved in zip(itertools.count(0, width), holdings, saves, strict=False):
            if is_saved:
                older += held.saved or NO_PAGES
                held.saved, held.pages = held.pages, fresh[start : start + width]
            else:
                self.replace(held, fresh[start : start + width])
        self.give(older)

    def hand_saved_to(self, node: Node, held: Holding) -> None:
        if held.saved is None or node.pages[self.index]:
            self.drop_saved(held)
            return
        if held.saved is held.pages:
            self.lend_from(node, held)
        else:
            self.add(node, held.saved)
        held.saved = None

    def drop_saved(self, held: Holding) -> None:
        if held.saved is not None and held.saved is not held.pages:
            self.give(held.saved)
        held.saved = None


class EncoderRule(WholeRule, TableRule):
    """The root of a request's namespace owns the pages from the step that writes them on."""

    def first_column(self, end: Length) -> Length:
        return end

    def columns_in_step(self, kept: np.ndarray, ends: np.ndarray, encoder_len: int) -> Any:
        return -(-encoder_len // self.page_size)

    def columns_at(self, length: int, encoder_len: int) -> range:
        return range(-(-encoder_len // self.page_size))

    def borrow(self, node: Node, root: Node) -> Holding:
        return self._borrow_from(root)

    def add(self, node: Node, pages: Pages) -> None:
        node.kept_from[self.index] = -NEVER  # An encoder's pages are never spare.
        super().add(node, pages)

    def num_wanted(self, held: Holding, write: Write) -> int:
        return 0 if held.pages else -(-write.encoder_len // self.page_size) * self.width

    def entries(self, held: Holding, write: Write, fresh: Pages) -> tuple[int, Pages]:
        return 0, fresh or (NO_PAGES if write.send_from else held.pages)

    def commit(self, held: Holding, write: Write, fresh: Pages, root: Node) -> None:
        self.receive(held, root, range(0), fresh, root)

    def receive(self, held: Holding, node: Node, columns: range, pages: Pages, root: Node) -> None:
        if not pages:
            return
        if root.pages[self.index]:  # Another request was first.
            self.give(pages)
        else:
            self.add(root, pages)
        held.pages, held.lender = self._borrow_from(root).pages, root
