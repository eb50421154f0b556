"""scikit-learn's searches, on one reservation and one binning of the data."""

from gpuboost.estimators.search.searches import GridSearchCV, RandomizedSearchCV

__all__ = ["GridSearchCV", "RandomizedSearchCV"]
