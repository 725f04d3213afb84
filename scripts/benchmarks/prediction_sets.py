"""The coverage of prediction sets on Banking77, and whether MAPIE gives the same sets. It needs that package.

MANYHEADS_DATA=FOLDER python scripts/benchmarks/prediction_sets.py
"""

import numpy as np
import torch
from fit_problems import embeddings
from mapie.classification import SplitConformalClassifier
from measure import print_row

from manyheads import conformalize
from manyheads.estimator import HeadClassifier

SPLITS, HELD_OUT = 200, 1000


def share_like_mapie(estimator, features, target, split, coverage):
    held, new = split
    peer = SplitConformalClassifier(estimator, coverage, "lac", prefit=True).conformalize(features[held], target[held])
    conformalize(estimator.head_, features[held], target[held], coverage=coverage)
    ours = estimator.head_.predict_set(torch.from_numpy(features[new])).numpy()
    return (ours == peer.predict_set(features[new])[1][..., 0]).all(1).mean()


def outcomes(head, features, target, split, coverage):
    held, new = split
    conformalize(head, features[held], target[held], coverage=coverage)
    sets = head.predict_set(torch.from_numpy(features[new])).numpy()
    return sets[np.arange(len(new)), target[new]].mean(), sets.sum(1).mean(), (~sets.any(1)).mean()


if __name__ == "__main__":
    (train, train_target), (features, target) = (embeddings("banking77", split) for split in ("train", "test"))
    estimator, features = HeadClassifier(C=30).fit(train.astype(np.float32), train_target), features.astype(np.float32)
    rng = np.random.default_rng(0)
    splits = [np.split(rng.permutation(len(target)), [HELD_OUT]) for _ in range(SPLITS)]
    print_row("Asked", "Coverage, mean ± sd", "Mean size", "Empty sets", "Sets equal to MAPIE's", header=True)
    for asked in (0.9, 0.95, 0.99):
        covered, size, empty = np.array([outcomes(estimator.head_, features, target, one, asked) for one in splits]).T
        same = np.mean([share_like_mapie(estimator, features, target, one, asked) for one in splits[:10]])
        cells = (f"{covered.mean():.3f} ± {covered.std():.3f}", f"{size.mean():.2f}", f"{empty.mean():.1%}")
        print_row(f"{asked:.2f}", *cells, f"{same:.2%}")
