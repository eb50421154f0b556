import numpy as np

from tests.samples import FEATURES, mixed_frame

SMALL = {"n_estimators": 10, "n_workers": 1}
FRAME = mixed_frame(900)
TABLE = FRAME[FEATURES]
QUERIES = FRAME[["size", "gappy", "city"]].assign(
    qid=np.arange(len(FRAME)) // 15, grade=np.digitize(FRAME["price"], [0, 1.5, 3])
)
