"""`tune`: one model from a portfolio of settings, each fitted over folds, and blended by out-of-fold loss.

`options` checks the arguments, `portfolio` lists the settings, `tuner` has them fitted by a search
coordinator, `scoring` evaluates out-of-fold margins, and `blending` joins the best models.
"""
