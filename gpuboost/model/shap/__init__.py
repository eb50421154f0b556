"""Exact TreeSHAP, in time proportional to a tree's nodes.

Take a leaf of value v. For each feature j on its path, let z_j be the share of the cover that the path keeps
at the splits on j, and o_j be 1 if the row follows the path at all of them and else 0. Shapley's weights are
Beta integrals, so the leaf gives feature i

    the integral from 0 to 1 of  v * prod_j f_j(t) * (o_i - z_i) / f_i(t),  f_j(t) = z_j (1 - t) + o_j t.

That is a polynomial of a degree below the number of features on the path, which Gauss-Legendre quadrature
integrates exactly with half as many points. One tour of a tree serves all its leaves: going down it
multiplies the f_j, and coming up it sums the leaves' products and credits each split's feature. A feature
that is split again takes back what its earlier split put in.

Every row makes the same tour, so rows fill a CPU's vectors or a GPU's warps without diverging.
"""

from gpuboost.model.shap.touring import contributions

__all__ = ["contributions"]
