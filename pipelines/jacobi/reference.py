"""The same iteration in NumPy. It adds in float32 and in the kernel's order, to stop on the same pass."""

import numpy as np


def sweep(heat, plate):
    padded = np.pad(plate, 1)
    return (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] + heat) / 4


def solve(heat, tolerance, most_passes):
    plate = np.zeros_like(heat)
    for count in range(1, most_passes + 1):
        halfway = sweep(heat, plate)
        plate = sweep(heat, halfway)
        if abs(plate - halfway).max() < tolerance:
            return plate, count
    return plate, most_passes


def solution(heat, tolerance, most_passes):
    return solve(heat, tolerance, most_passes)[0]


def passes(heat, tolerance, most_passes):
    return solve(heat, tolerance, most_passes)[1]
