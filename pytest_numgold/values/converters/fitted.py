"""These converters are for objects whose attributes hold scratch memory or an internal layout."""

from typing import Any

import numpy as np

from pytest_numgold.values.converters.converter import Converter, subclass_of


def _spline(spline: Any) -> dict[str, Any]:
    """Convert a spline of FITPACK, which leaves the rest of its work arrays uninitialised."""
    knots, coefficients, degree = spline._eval_args
    return {
        "t": knots,
        "c": coefficients[: len(knots) - degree - 1],
        "k": degree,
        "ext": spline.ext,
        "residual": float(spline.get_residual()),
    }


def _kd_tree(tree: Any) -> dict[str, Any]:
    """Convert a tree without its nodes, which follow from the points and only speed up a query."""
    return {"data": tree.data, "leafsize": tree.leafsize, "boxsize": tree.boxsize}


CONVERTERS = (
    Converter(subclass_of("scipy.interpolate", "UnivariateSpline"), _spline),
    Converter(subclass_of("scipy.spatial", "cKDTree"), _kd_tree),
    Converter(subclass_of("scipy.spatial.transform", "Rotation"), lambda x: x.as_matrix()),
    Converter(subclass_of("numpy.random", "RandomState"), lambda x: x.get_state(legacy=False)),
    Converter(subclass_of("ctypes", "Array", "Structure", "c_double", "c_float"), np.asarray),
    # Each Cython module has its own class of memory views.
    Converter(lambda cls: cls.__name__ == "_memoryviewslice", np.asarray),
)
