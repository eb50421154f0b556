"""`tune`: one model from a portfolio of settings, each fitted over folds, and blended by out-of-fold loss.

`tune` reads the arguments, `portfolio` lists the settings, `tuner` has them fitted by a search coordinator,
`scoring` evaluates out-of-fold margins, and `blending` chooses weights and joins the trees.
"""
