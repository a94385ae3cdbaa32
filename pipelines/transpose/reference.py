from numpy.lib.stride_tricks import sliding_window_view


def result(matrix):
    return sliding_window_view(matrix, (3, 3)).mean(axis=(2, 3), dtype="float64").T
