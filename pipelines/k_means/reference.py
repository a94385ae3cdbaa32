import numpy as np


def given(points):
    return points.astype(np.float64)


def distances(points, centres):
    return ((points[:, None] - centres) ** 2).sum(2)


def centres_rest(centres, points):
    """Each is the mean of the points that are nearest to it."""
    labels = distances(points, centres).argmin(1)
    means = [points[labels == it].mean(0) for it in np.unique(labels)]
    return np.allclose(centres[np.unique(labels)], means, atol=1e-2)


def labels_rest(labels, points):
    """No point is nearer to the mean of another cluster."""
    used, own = np.unique(labels, return_inverse=True)
    gaps = distances(points, np.array([points[labels == it].mean(0) for it in used]))
    return np.allclose(gaps[np.arange(len(points)), own], gaps.min(1), atol=1e-5)
