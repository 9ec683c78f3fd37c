"""Prints the shape that numpy.einsum gives each case, or null if it refuses."""

import json
import sys

import numpy as np


def output_shape(text, shapes):
    try:
        return np.shape(np.einsum(text, *(np.zeros(shape) for shape in shapes)))
    except ValueError:
        return None


json.dump([output_shape(**case) for case in json.load(sys.stdin)], sys.stdout)
