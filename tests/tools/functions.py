import itertools
import time

import numpy as np

_calls = itertools.count()


def twice(x):
    return 2 * x


def four_times(x):
    return 4 * x


def running_total(x, total):
    return total + x


def sum_of(x):
    return x.sum(dtype=np.float64)


def large(x):
    return x[x > 0.5]


def same_set(got, expected):
    return np.array_equal(np.sort(got), np.sort(expected))


def dawdle(x, y, seconds):
    time.sleep(seconds)
    y[...] = x


def half_done(x, y):
    y[:50] = x[:50]


def accumulate(x, y):
    y += x


def restless(x, y, step):
    y[...] = x + step * (next(_calls) % 7)
