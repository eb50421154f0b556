"""Decision trees as flat arrays, and the checks that trees from a file must pass."""

from dataclasses import dataclass, replace

import numpy as np

from gpuboost.errors import DataError

LEAF = -1  # In place of a child.
# No value is below this, minus infinity being raised to it. As a threshold it splits off missing values.
LOWEST_VALUE = np.finfo(np.float32).min
# The sets that gpuboost grows span at most 9 words. Restated ones and XGBoost's can span thousands.
_SPARE_SET_WORDS, _WORDS_PER_CATEGORY = 1 << 24, 16
MAX_CODES = 1 << 24  # float32 tells this many categories apart.
NODE_FIELDS = ("left", "right", "feature", "threshold", "missing_left", "value", "gain", "cover")


@dataclass(frozen=True, eq=False)
class Trees:
    """The nodes of all trees, one tree after the other; children are numbered within their tree.

    A row goes right at a node with categories if it has one of them, and at any other if its value is
    not below the threshold. `starts` and `category_starts` end with their totals. A model of XGBoost's may
    have leaves that pruning cut off, which stay so that the other nodes keep their numbers.
    """

    starts: np.ndarray  # int64 [trees + 1]
    left: np.ndarray  # int32 [nodes]
    right: np.ndarray  # int32 [nodes]
    feature: np.ndarray  # int32 [nodes]
    threshold: np.ndarray  # float32 [nodes]
    missing_left: np.ndarray  # bool [nodes]
    # float32 [nodes]: what the node adds to the margin, if it is a leaf. Vector leaves are [nodes, outputs].
    value: np.ndarray
    gain: np.ndarray  # float32 [nodes]
    cover: np.ndarray  # float32 [nodes]
    category_starts: np.ndarray  # int64 [nodes + 1]
    categories: np.ndarray  # int32

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def has_vector_leaves(self) -> bool:
        """Whether each tree adds to all outputs. Its gains and covers are then sums over the outputs."""
        return self.value.ndim == 2

    @property
    def payloads(self) -> np.ndarray:
        """For each node, its threshold, or its value if it is a leaf. A vector leaf has 0."""
        return np.where(self.left == LEAF, 0 if self.has_vector_leaves else self.value, self.threshold)

    @property
    def roots(self) -> np.ndarray:
        """For each node, the position of its tree's root."""
        return np.repeat(self.starts[:-1], np.diff(self.starts))

    @property
    def is_categorical(self) -> np.ndarray:
        return np.diff(self.category_starts) > 0

    @property
    def is_pruned(self) -> np.ndarray:
        return self._parent_counts() == 0

    def splits_and_children(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the nodes that split, and their children as `[2, splits]`, counted through all trees."""
        splits = np.flatnonzero(self.left != LEAF)
        return splits, self.roots[splits] + np.array([self.left[splits], self.right[splits]])

    def _parent_counts(self) -> np.ndarray:
        """Return each node's number of parents. A root counts as having one."""
        entered = np.append(self.starts[:-1], self.splits_and_children()[1])
        return np.bincount(entered, minlength=len(self.left))

    def for_output(self, output: int) -> "Trees":
        """Return the same trees with scalar leaves, which hold one output of these vector leaves."""
        return replace(self, value=np.ascontiguousarray(self.value[:, output]))

    def with_more_categories(self, nodes: np.ndarray, codes: np.ndarray) -> "Trees":
        """Return a copy in which `codes[i]` also goes right at `nodes[i]`, with sorted sets."""
        counts = np.diff(self.category_starts)
        nodes = np.concatenate([np.repeat(np.arange(len(counts)), counts), nodes])
        keys = nodes.astype(np.int64, copy=False) << 32 | np.concatenate([self.categories, codes])
        keys.sort(kind="stable")  # Fast on the sorted runs that callers have.
        starts = np.cumulative_sum(np.bincount(nodes, minlength=len(counts)), include_initial=True)
        return replace(self, category_starts=starts, categories=keys.astype(np.int32))

    def with_categories_below(self, counts: np.ndarray) -> "Trees":
        """Return a copy whose sets hold only the codes below `counts[feature]`."""
        is_kept = self.categories < np.repeat(counts[self.feature], np.diff(self.category_starts))
        starts = np.cumulative_sum(is_kept, dtype=np.int64, include_initial=True)[self.category_starts]
        return replace(self, category_starts=starts, categories=self.categories[is_kept])

    def word_spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the first word and the number of words of each category set, as a bitset of 32-bit words."""
        firsts, words = self.category_starts[:-1][self.is_categorical], self.categories >> 5
        first_word = np.minimum.reduceat(words, firsts)
        return first_word, np.maximum.reduceat(words, firsts) - first_word + 1

    def spare_set_words(self) -> int:
        """Return how many more words the sets' bitsets may take, or a negative number if they take too many.

        Two categories far apart take many words, so a small file could ask for any amount of memory.
        """
        max_words = min(_SPARE_SET_WORDS + _WORDS_PER_CATEGORY * len(self.categories), np.iinfo(np.int32).max)
        return max_words - int((self.word_spans()[1] + 2).sum())

    def check(self, category_counts: np.ndarray) -> None:
        """Raise `DataError` unless the trees are well formed.

        The kernels follow these numbers unchecked, so trees from a file must pass here first.
        """
        self.check_nodes(category_counts)
        self.check_set_memory()

    def check_nodes(self, category_counts: np.ndarray) -> None:
        """The first part of `check`. A feature without categories, such as a derived one, has the count 0."""
        sizes = np.diff(self.starts)
        require(sizes > 0, "a tree has no nodes")
        node, size = np.arange(len(self.left)) - self.roots, np.repeat(sizes, sizes)
        is_split = self.left != LEAF
        require(is_split | (self.right == LEAF), "a node has one child")
        for child in (self.left, self.right):
            require(
                ~is_split | ((child > node) & (child < size)), "a child is out of range or before its parent"
            )
        parent_counts = self._parent_counts()
        require((parent_counts == 1) | ((parent_counts == 0) & ~is_split), "a node has no parent, or two")
        require((self.feature >= 0) & (self.feature < len(category_counts)), "a split names no feature")
        for numbers in (self.threshold, self.value, self.gain, self.cover):
            require(np.isfinite(numbers), "a number is not finite")
        listed, available = np.diff(self.category_starts), category_counts[self.feature]
        suits = np.where(is_split, (listed > 0) | (available == 0), listed == 0)
        require(suits, "a split does not suit its feature's type")
        bounds = np.repeat(np.where(available > 0, available, MAX_CODES), listed)
        require((self.categories >= 0) & (self.categories < bounds), "a category is unknown")

    def check_set_memory(self) -> None:
        """The second part of `check`."""
        require(self.spare_set_words() >= 0, "its sets of categories are too large")


def require(condition: np.ndarray | bool, problem: str) -> None:
    """Raise `DataError(problem)` unless `condition` is true throughout."""
    if condition is not True and not np.all(condition):  # It is called for each of very many features.
        raise DataError(problem)
