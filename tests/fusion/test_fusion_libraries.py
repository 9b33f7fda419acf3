"""`uk.fuse` on other people's functions, where they lie. Each must give its own answer."""

import copy
import importlib
import warnings

import numpy as np
import pytest

import ukernel as uk

pytestmark = pytest.mark.slow

# By module, each function and its arguments. x, y and w are vectors, and a and b matrices.
CALLS = {
    "scipy.special": "softmax a | log_softmax a | logsumexp a | logsumexp a 1",
    "scipy.stats": """
        zscore a | gmean a | hmean x | sem a | skew a | kurtosis x | variation a | iqr x
        entropy x y | circmean x | circvar x | rankdata x | trim_mean x 0.1 | zmap x y | moment x 3
        gstd x | median_abs_deviation x | pearsonr x y | yeojohnson x 0.5 | boxcox x 0.5
    """,
    "scipy.spatial.distance": """
        cosine x y | correlation x y w | euclidean x y | sqeuclidean x y | cityblock x y
        canberra x y | braycurtis x y | chebyshev x y | minkowski x y 3 | jensenshannon x y
        hamming x y
    """,
    "scipy.signal": "detrend x | sawtooth x | square x | chirp x 1 1 5 | gausspulse x | hilbert x",
    "scipy.integrate": "trapezoid x y | simpson x | cumulative_trapezoid a",
    "scipy.optimize": "rosen x | rosen_der x | rosen_hess_prod x y",
    "scipy.cluster.vq": "whiten a",
    "scipy.constants": "convert_temperature x 'C' 'F' | lambda2nu x",
    "scipy.ndimage": "center_of_mass a | sobel a",
    "sklearn.metrics": """
        mean_squared_error x y | mean_absolute_error x y | r2_score x y | max_error x y
        explained_variance_score x y | mean_poisson_deviance x y | mean_pinball_loss x y
    """,
    "sklearn.metrics.pairwise": "rbf_kernel a b | cosine_similarity a b",
    "sklearn.preprocessing": "scale a | normalize a | minmax_scale a | robust_scale a",
    "sklearn.utils.extmath": "softmax a | row_norms a | safe_sparse_dot a b.T",
    "skimage.color": """
        rgb2gray rgb | rgb2hsv rgb | hsv2rgb rgb | rgb2xyz rgb | xyz2rgb rgb | rgb2lab rgb
        xyz2lab rgb | lab2lch rgb | rgb2ycbcr rgb | rgb2hed rgb | deltaE_cie76 rgb rgb[::-1]
        gray2rgb a | deltaE_ciede2000 rgb rgb[::-1] | deltaE_cmc rgb rgb[::-1]
    """,
    "skimage.exposure": "adjust_gamma a 2.2 | adjust_log a | adjust_sigmoid a",
    "skimage.metrics": "normalized_root_mse a b | peak_signal_noise_ratio a b",
    "skimage.restoration": "denoise_tv_chambolle a 0.1 0 5",
    "skimage.util": "invert a | img_as_ubyte a",
    "astropy.stats": """
        biweight_location x | biweight_midvariance x | circmean x | mad_std x | circvar x
        signal_to_noise_oir_ccd x 1 2 3 4 5
    """,
    "astropy.coordinates": "angular_separation x y w x",
    "numpy": "sinc x | unwrap x | polyval [1,2,3] x | cov a | i0 x | cross rgb rgb[::-1]",
}
CASES = [
    (module, *call.split())
    for module, text in CALLS.items()
    for line in text.strip().splitlines()
    for call in line.split(" | ")
]


def arguments(names, side):
    draw = np.random.default_rng(0).uniform
    shapes = dict.fromkeys("xyw", side**2) | dict.fromkeys("ab", (side, side))
    arrays = {name: draw(0.1, 1, shape) for name, shape in shapes.items()}
    return [eval(name, arrays | {"rgb": draw(0.1, 1, (side, side, 3))}) for name in names]


def assert_alike(given, expected):
    assert type(given) is type(expected)
    if isinstance(expected, tuple):
        for pair in zip(given, expected, strict=True):
            assert_alike(*pair)
        return
    assert np.asarray(given).dtype == np.asarray(expected).dtype
    assert np.asarray(given).strides == np.asarray(expected).strides
    np.testing.assert_allclose(given, expected, 1e-9, 1e-11 * np.abs(expected).max())


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(case[:2]))
def test_a_librarys_function_gives_its_own_answer(case):
    module, name, *names = case
    function = getattr(pytest.importorskip(module), name)
    warnings.simplefilter("ignore")
    for side in (4, 200):
        given, plain = (copy.deepcopy(arguments(names, side)) for _ in range(2))
        assert_alike(uk.fuse(function)(*given), function(*plain))
        assert all(map(np.array_equal, given, plain))


def test_most_of_them_have_steps_in_loops():
    looped = 0
    for module, name, *names in CASES:
        pytest.importorskip(module)
        why = uk.fuse(getattr(importlib.import_module(module), name)).explain(*arguments(names, 9))
        looped += bool(why.loops)
    assert len(CASES) > 90 and looped > len(CASES) / 2
