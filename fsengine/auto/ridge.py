"""A ridge fit on a Gram matrix, updated by block inversion as items enter and leave."""

from collections.abc import Collection

import numpy as np

from fsengine.auto.design import Design
from fsengine.kernels.arrays import Array


class RidgeState:
    """Statistics are chi-square values. Arrays by item follow the order of `design.items`."""

    def __init__(self, design: Design) -> None:
        self.design, self.items = design, list[int]()
        self._gram = design.gram + np.diag(design.get_penalties())
        self._active = np.empty(0, np.intp)  # the terms in the model
        self._active_gram = self._gram[self._active]
        self._inverse = np.empty((0, 0))  # of the active terms' Gram matrix
        self._variances = self._gram.diagonal().copy()  # of all terms, given the active ones
        self._block_sizes = np.bincount(design.block_ids, minlength=len(design.block_items))
        self._block_starts = self._block_sizes.cumsum() - self._block_sizes
        self._item_blocks = {item: block for block, item in enumerate(design.items)}
        self._joint_blocks = range(len(design.items), len(design.block_items))
        self.degrees_of_freedom = self._block_sizes[: len(design.items)] * design.links.shape[1]
        self.add_items(())  # the forced columns

    def add_items(self, items: Collection[int]) -> None:
        terms = self._get_new_terms(items)
        self.items += items
        projection = self._inverse @ self._active_gram[:, terms]
        partial = self._gram[terms] - projection.T @ self._active_gram
        inverse = np.linalg.inv(partial[:, terms])
        self._variances -= (inverse @ partial * partial).sum(axis=0)
        border, count = -projection @ inverse, len(self._active)
        grown = np.empty((count + len(terms),) * 2)
        grown[:count, :count] = self._inverse - border @ projection.T
        grown[:count, count:], grown[count:, :count] = border, border.T
        grown[count:, count:] = inverse
        self._set_active(np.concatenate([self._active, terms]), grown)

    def remove_item(self, item: int) -> None:
        self.items.remove(item)
        blocks = [k for k, items in enumerate(self.design.block_items) if item in items]
        leaving = np.isin(self.design.block_ids[self._active], blocks)
        rows = self._inverse[leaving]
        inverse, partial = np.linalg.inv(rows[:, leaving]), rows @ self._active_gram
        self._variances += (inverse @ partial * partial).sum(axis=0)
        shrunk = self._inverse - rows.T @ inverse @ rows
        self._set_active(self._active[~leaving], shrunk[np.ix_(~leaving, ~leaving)])

    def compute_item_gains(self) -> Array:
        """The score statistic of each unselected item, treating its terms as orthogonal."""
        gains = (self._links**2).sum(axis=1) / np.maximum(self._variances, 1e-12)
        by_block = np.bincount(self.design.block_ids, gains, len(self._block_sizes))
        return np.asarray(by_block[: len(self.design.items)] * self.scale)

    def compute_joint_gain(self, items: Collection[int]) -> tuple[float, int]:
        """The score statistic of `items` with the interactions that they complete, and its
        degrees of freedom."""
        terms = self._get_new_terms(items)
        cross, links = self._active_gram[:, terms], self._links[terms]
        covariance = self._gram[np.ix_(terms, terms)] - cross.T @ self._inverse @ cross
        return float(np.vdot(links, np.linalg.solve(covariance, links))) * self.scale, links.size

    def compute_item_losses(self) -> Array:
        """The Wald statistic of each of `items`, with the interactions that need it."""
        losses = (self._coefficients**2).sum(axis=1) / self._inverse.diagonal()
        by_block = np.bincount(self.design.block_ids[self._active], losses, len(self._block_sizes))
        by_item = by_block[[self._item_blocks[item] for item in self.items]]
        for k in self._joint_blocks:
            by_item += by_block[k] * np.isin(self.items, self.design.block_items[k])
        return np.asarray(by_item * self.scale)

    def compute_correlations(self, item: int) -> Array:
        """The absolute correlation of the first term of `item` with that of each item."""
        gram, block = self.design.gram, self._item_blocks[item]
        terms = np.minimum(self._block_starts[: len(self.design.items)], len(gram) - 1)
        scales = np.sqrt(gram.diagonal()[terms]) + 1e-12
        return np.asarray(np.minimum(np.abs(gram[terms[block], terms]) / scales / scales[block], 1))

    def _get_new_terms(self, items: Collection[int]) -> Array:
        blocks, selected = [self._item_blocks[item] for item in items], {*self.items, *items}
        for block in self._joint_blocks:
            members = self.design.block_items[block]
            is_new = not set(members).isdisjoint(items) if members else not items
            if is_new and selected.issuperset(members):
                blocks.append(block)
        return np.concatenate(
            [self._block_starts[k] + np.arange(self._block_sizes[k]) for k in blocks]
        )

    def _set_active(self, active: Array, inverse: Array) -> None:
        design, links = self.design, self.design.links[active]
        inverse = (inverse + inverse.T) / 2  # any asymmetry from rounding would grow at each update
        self._active, self._inverse, self._active_gram = active, inverse, self._gram[active]
        self._coefficients = inverse @ links
        self._links = design.links - self._active_gram.T @ self._coefficients
        self.unexplained = max(
            design.total_variance - float(np.vdot(links, self._coefficients)), 1e-12
        )
        # Converts explained variance to a chi-square statistic.
        self.scale = design.row_count * design.links.shape[1] / self.unexplained
