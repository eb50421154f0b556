"""Converts a model to an ONNX graph, which encodes the features, sums the trees and applies the link.

onnxmltools' converter for XGBoost's file would need encoded rows, and gives wrong values for several
objectives without an error.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from gpuboost.data.adapters.columns import FeatureKind
from gpuboost.data.schema import Feature, Schema
from gpuboost.data.table_entries import PAIR_SHIFT
from gpuboost.errors import DataError
from gpuboost.model.derived import CategoryTable
from gpuboost.model.model_data import ModelData
from gpuboost.model.predict.predictor import class_array
from gpuboost.model.trees import LEAF, LOWEST_VALUE, Trees
from gpuboost.objectives import links
from scheduler_plugins.version import __version__

_ML = "ai.onnx.ml"
_OPSETS, _IR_VERSION = {"": 21, _ML: 5}, 10  # The first with sets of categories.
_ML_OPERATORS = ("LabelEncoder", "TreeEnsemble")
_BRANCH_LT, _BRANCH_MEMBER = 1, 6
_ROWS = "rows"
_NAN = np.float32(np.nan)


class _Graph:
    """A graph under construction. A tensor is known by its name."""

    def __init__(self, feature_names: list[str]) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: list[TensorProto] = []
        self._reserved = set(feature_names)

    def unique(self, name: str) -> str:
        """Return a name that no feature has."""
        while name in self._reserved:
            name += "_"
        return name

    def input(self, name: str, kind: int, *row_shape: int) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, kind, [_ROWS, *row_shape]))
        return name

    def output(self, name: str, tensor: str, dtype: np.dtype, width: int) -> None:
        """Add `[rows, width]` as an output, without the second axis if its length is 1."""
        name, row_shape = self.unique(name), [width] if width > 1 else []
        self._nodes.append(helper.make_node("Reshape", [tensor, self._named([-1, *row_shape])], [name]))
        kind = helper.np_dtype_to_tensor_dtype(dtype)
        self._outputs.append(helper.make_tensor_value_info(name, kind, [_ROWS, *row_shape]))

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Add a node, and return its first result. An operand that is not a name becomes a constant."""
        name = f"{operator} {len(self._nodes)}"
        results = [self.unique(one) for one in ([name, f"{name} indices"] if operator == "TopK" else [name])]
        arrays = {k: numpy_helper.from_array(v) for k, v in attributes.items() if isinstance(v, np.ndarray)}
        domain, inputs = _ML if operator in _ML_OPERATORS else "", list(map(self._named, operands))
        self._nodes.append(helper.make_node(operator, inputs, results, domain=domain, **attributes | arrays))
        return results[0]

    def model(self) -> onnx.ModelProto:
        return helper.make_model(
            helper.make_graph(self._nodes, "gpuboost", self._inputs, self._outputs, self._constants),
            opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
            ir_version=_IR_VERSION,
            producer_name="gpuboost",
            producer_version=__version__,
        )

    def _named(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        name = self.unique(f"constant {len(self._constants)}")
        self._constants.append(numpy_helper.from_array(np.asarray(operand), name))
        return name


def to_onnx(model_data: ModelData) -> onnx.ModelProto:
    """Return the graph that predicts as `Model.predict` does by default."""
    ensemble, schema, float32 = model_data.ensemble, model_data.schema, np.dtype(np.float32)
    graph, outputs, link = _Graph(schema.names), ensemble.outputs, ensemble.objective.link
    sums = _leaf_sums(graph, _features(graph, model_data), model_data)
    if schema.base_margin is None:
        margins = graph("Add", sums, link.base_margin(ensemble.base_score).astype(np.float32))
    else:
        margins = graph("Add", sums, graph.input(graph.unique("base_margin"), TensorProto.FLOAT, outputs))

    if model_data.has_output_by_class:
        positions, width = graph("ArgMax", margins, axis=1), 1
    else:
        threshold = np.float32(0.5 if model_data.sums_probabilities else 0)
        positions, width = graph("Cast", graph("Greater", margins, threshold), to=TensorProto.INT64), outputs
    if ensemble.objective.predicts_class and model_data.has_output_by_class:
        graph.output("value", graph("Cast", positions, to=TensorProto.FLOAT), float32, 1)
    else:
        graph.output("value", _LINKS[link](graph, margins, outputs), float32, outputs)
    graph.output("margin", margins, float32, outputs)
    if model_data.classes:
        labels = class_array(model_data.classes)
        graph.output("class", graph("Gather", labels, positions), labels.dtype, width)
    return graph.model()


def _features(graph: _Graph, model_data: ModelData) -> str:
    """Add the inputs, and return float32 `[rows, features]` with the derived features at the end."""
    schema, entries = model_data.schema, {}
    if not schema.has_names and all(feature.kind == FeatureKind.NUMBER for feature in schema.features):
        return _numbers(graph, graph.input("X", TensorProto.FLOAT, len(schema.features)), schema)
    columns = []
    for position, feature in enumerate(schema.features):
        if feature.kind == FeatureKind.CATEGORY:
            entries[position] = _entries(graph, feature)
            codes = np.append(_NAN, np.arange(len(feature.categories), dtype=np.float32))
            column = graph("Gather", codes, entries[position])
        elif feature.kind == FeatureKind.DATE:
            seconds = graph("Sub", graph.input(feature.name, TensorProto.DOUBLE), np.float64(feature.origin))
            column = graph("Cast", seconds, to=TensorProto.FLOAT)
        else:
            column = _numbers(graph, graph.input(feature.name, TensorProto.FLOAT), schema)
        columns.append(graph("Unsqueeze", column, [1]))
    columns += [_look_up(graph, table, entries) for table in model_data.ensemble.derived.tables]
    return graph("Concat", *columns, axis=1)


def _numbers(graph: _Graph, values: str, schema: Schema) -> str:
    if schema.missing is not None:
        values = graph("Where", graph("Equal", values, np.float32(schema.missing)), _NAN, values)
    return graph("Where", graph("Less", values, LOWEST_VALUE), LOWEST_VALUE, values)


def _entries(graph: _Graph, feature: Feature) -> str:
    """Add a categorical input, and return its codes plus 1, with 0 for an unknown category."""
    if isinstance(feature.categories[0], str):
        return _positions(
            graph, graph.input(feature.name, TensorProto.STRING), np.array(feature.categories, object)
        )
    ids = np.array(feature.categories, feature.integer_type).astype(np.int64)
    return _positions(graph, graph.input(feature.name, TensorProto.INT64), ids)


def _positions(graph: _Graph, wanted: str, keys: np.ndarray) -> str:
    """Return each wanted key's position among `keys` plus 1, or 0 if it is not among them."""
    positions, absent = np.arange(1, len(keys) + 1, dtype=np.int64), np.zeros(1, np.int64)
    return graph("LabelEncoder", wanted, keys_tensor=keys, values_tensor=positions, default_tensor=absent)


def _look_up(graph: _Graph, table: CategoryTable, entries: dict[int, str]) -> str:
    found = entries[table.sources[0]]
    if table.keys is not None:
        pairs = graph("Add", graph("Mul", found, np.int64(1 << PAIR_SHIFT)), entries[table.sources[1]])
        found = _positions(graph, pairs, table.keys)
    return graph("Gather", table.values.T, found)


def _leaf_sums(graph: _Graph, features: str, model_data: ModelData) -> str:
    """Return the sums of the trees as `[rows, outputs]`.

    The operator's leaves are scalars, so trees with vector leaves are listed once for each output.
    """
    ensemble, trees = model_data.ensemble, model_data.ensemble.trees
    count = model_data.default_rounds * ensemble.trees_per_round
    if not count:  # The operator needs a tree.
        raise DataError("A model without trees cannot be converted to ONNX.")
    parts = map(trees.for_output, range(ensemble.outputs)) if trees.has_vector_leaves else [trees]
    targets = ensemble.output_of_trees
    sums = [graph("TreeEnsemble", features, **_tree_attributes(part, count, targets)) for part in parts]
    return graph("Concat", *sums, axis=1) if trees.has_vector_leaves else sums[0]


def _tree_attributes(trees: Trees, count: int, targets: np.ndarray) -> dict[str, Any]:
    """Return the first `count` trees as the operator lists them: the splits, and apart from them the leaves.

    A tree that is a single leaf gets a split with that leaf on both sides.
    """
    nodes, roots = np.arange(trees.starts[count]), trees.starts[:count]
    is_leaf = trees.left[nodes] == LEAF
    splits, leaves = np.union1d(nodes[~is_leaf], roots), nodes[is_leaf]
    is_set = trees.is_categorical[splits]
    left, right = (
        np.where(is_leaf[splits], splits, trees.roots[splits] + child[splits])
        for child in (trees.left, trees.right)
    )
    attributes = {
        "n_targets": int(targets.max()) + 1,
        "tree_roots": splits.searchsorted(roots).tolist(),
        "nodes_featureids": trees.feature[splits].tolist(),
        "nodes_modes": np.where(is_set, _BRANCH_MEMBER, _BRANCH_LT).astype(np.uint8),
        "nodes_splits": trees.threshold[splits],
        "nodes_missing_value_tracks_true": (trees.missing_left[splits] != is_set).astype(int).tolist(),
        "leaf_targetids": np.repeat(targets, np.diff(trees.starts))[leaves].tolist(),
        "leaf_weights": trees.value[leaves],
    }
    # A row goes left if it is below a threshold, but right if it is in a set.
    for branch, child in {
        "true": np.where(is_set, right, left),
        "false": np.where(is_set, left, right),
    }.items():
        attributes[f"nodes_{branch}leafs"] = is_leaf[child].astype(int).tolist()
        numbers = np.where(is_leaf[child], leaves.searchsorted(child), splits.searchsorted(child))
        attributes[f"nodes_{branch}nodeids"] = numbers.tolist()
    if is_set.any():
        ends = trees.category_starts[splits[is_set] + 1]
        attributes["membership_values"] = np.insert(
            trees.categories[: ends[-1]].astype(np.float32), ends, _NAN
        )
    return attributes


def _stacked(graph: _Graph, margins: str, outputs: int) -> str:
    steps = graph("Add", graph("Softplus", margins), np.float32(links.MIN_GAP))
    return graph("CumSum", graph("Where", np.arange(outputs) == 0, margins, steps), np.int64(1))


_LINKS: dict[links.Link, Callable[[_Graph, str, int], str]] = {
    links.IDENTITY: lambda graph, margins, outputs: margins,
    links.LOG_ODDS: lambda graph, margins, outputs: margins,
    links.LOGISTIC: lambda graph, margins, outputs: graph("Sigmoid", margins),
    links.EXPONENTIAL: lambda graph, margins, outputs: graph("Exp", margins),
    links.STEP: lambda graph, margins, outputs: graph("Relu", graph("Sign", margins)),
    links.SOFTMAX: lambda graph, margins, outputs: graph("Softmax", margins, axis=1),
    links.SORTED: lambda graph, margins, outputs: graph("TopK", margins, [outputs], largest=0),
    links.STACKED: _stacked,
}
