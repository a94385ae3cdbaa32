import numpy as np


def solution(heat):
    """Directly: sine waves are the eigenvectors of the five-point stencil."""
    angles = np.pi * np.arange(1, len(heat) + 1) / (len(heat) + 1)
    waves = np.sin(np.outer(np.arange(1, len(heat) + 1), angles)) * (2 / (len(heat) + 1)) ** 0.5
    gains = 2 - 2 * np.cos(angles)
    return waves @ (waves @ heat @ waves / np.add.outer(gains, gains)) @ waves


def passes(heat, tolerance):
    """In float64, so rounding may change the number a little."""
    r = p = heat.astype(np.float64)
    count, goal = 0, tolerance**2 * (rr := np.vdot(r, r))
    while rr > goal:
        wide = np.pad(p, 1)
        q = 4 * p - wide[:-2, 1:-1] - wide[2:, 1:-1] - wide[1:-1, :-2] - wide[1:-1, 2:]
        r = r - rr / np.vdot(p, q) * q
        p, rr, count = r + np.vdot(r, r) / rr * p, np.vdot(r, r), count + 1
    return count
