"""Calls of installed libraries' own functions, none of which was written for `uk.fuse`."""

from typing import Any, NamedTuple

import numpy as np

# By module, each function and its arguments. x, y and w are vectors, a and b are matrices, and rgb
# is an image. All their elements are from 0.1 to 1.
_CALLS = {
    "scipy.special": "softmax a | log_softmax a | logsumexp a | logsumexp a 1",
    "scipy.stats": """
        zscore a | gmean a | hmean x | sem a | skew a | kurtosis x | variation a | iqr x
        entropy x y | circmean x | circvar x | rankdata x | trim_mean x 0.1 | zmap x y | moment x 3
        gstd x | median_abs_deviation x | pearsonr x y | yeojohnson x 0.5 | boxcox x 0.5
        pmean x 2 | circstd x | gzscore x | tmean x | tvar x | describe x | ttest_ind x y
        ttest_rel x y | ttest_1samp x 0.5 | linregress x y | kstat x 3 | skewtest x | jarque_bera x
        differential_entropy x | boxcox_llf 0.5 x | wasserstein_distance x y
    """,
    "scipy.spatial.distance": """
        cosine x y | correlation x y w | euclidean x y | sqeuclidean x y | cityblock x y
        canberra x y | braycurtis x y | chebyshev x y | minkowski x y 3 | jensenshannon x y
        hamming x y | seuclidean x y w | jaccard x>0.5 y>0.5 | dice x>0.5 y>0.5 | yule x>0.5 y>0.5
    """,
    "scipy.signal": """
        detrend x | sawtooth x | square x | chirp x 1 1 5 | gausspulse x | hilbert x
        savgol_filter x 7 2 | wiener a | periodogram x | argrelmax x
    """,
    "scipy.integrate": "trapezoid x y | simpson x | cumulative_trapezoid a | cumulative_simpson x",
    "scipy.optimize": "rosen x | rosen_der x | rosen_hess_prod x y",
    "scipy.cluster.vq": "whiten a",
    "scipy.constants": "convert_temperature x 'C' 'F' | lambda2nu x",
    "scipy.ndimage": "center_of_mass a | sobel a | variance a | gaussian_gradient_magnitude a 1",
    "scipy.linalg": "norm a | khatri_rao a[:9] b[:9]",
    "sklearn.metrics": """
        mean_squared_error x y | mean_absolute_error x y | r2_score x y | max_error x y
        explained_variance_score x y | mean_poisson_deviance x y | mean_pinball_loss x y
        mean_squared_log_error x y | mean_absolute_percentage_error x y | mean_gamma_deviance x y
        median_absolute_error x y | root_mean_squared_error x y | brier_score_loss x>0.5 y
        accuracy_score x>0.5 y>0.5
    """,
    "sklearn.metrics.pairwise": """
        rbf_kernel a b | cosine_similarity a b | euclidean_distances a b | sigmoid_kernel a b
        polynomial_kernel a b | paired_euclidean_distances a b | paired_cosine_distances a b
    """,
    "sklearn.preprocessing": """
        scale a | normalize a | minmax_scale a | robust_scale a | maxabs_scale a | binarize a
    """,
    "sklearn.utils.extmath": "softmax a | row_norms a | safe_sparse_dot a b.T | squared_norm a",
    "skimage.color": """
        rgb2gray rgb | rgb2hsv rgb | hsv2rgb rgb | rgb2xyz rgb | xyz2rgb rgb | rgb2lab rgb
        xyz2lab rgb | lab2lch rgb | rgb2ycbcr rgb | rgb2hed rgb | deltaE_cie76 rgb rgb[::-1]
        gray2rgb a | deltaE_ciede2000 rgb rgb[::-1] | deltaE_cmc rgb rgb[::-1] | rgb2luv rgb
        rgb2yuv rgb | lch2lab rgb | lab2xyz rgb | deltaE_ciede94 rgb rgb[::-1] | hed2rgb rgb
    """,
    "skimage.exposure": """
        adjust_gamma a 2.2 | adjust_log a | adjust_sigmoid a | rescale_intensity a | equalize_hist a
    """,
    "skimage.filters": "sobel a | threshold_mean a | threshold_sauvola a | unsharp_mask a",
    "skimage.feature": "corner_harris a | corner_shi_tomasi a | shape_index a",
    "skimage.metrics": """
        normalized_root_mse a b | peak_signal_noise_ratio a b | mean_squared_error a b
    """,
    "skimage.restoration": "denoise_tv_chambolle a 0.1 0 5",
    "skimage.util": "invert a | img_as_ubyte a | img_as_float32 a | compare_images a b",
    "astropy.stats": """
        biweight_location x | biweight_midvariance x | circmean x | mad_std x | circvar x
        signal_to_noise_oir_ccd x 1 2 3 4 5 | circstd x | circcorrcoef x y | rayleightest x
        biweight_scale x | binom_conf_interval x*9//1 10 | poisson_conf_interval x
    """,
    "astropy.coordinates": "angular_separation x y w x",
    "pvlib.atmosphere": """
        get_relative_airmass x*80 | get_absolute_airmass x y*1e5 | alt2pres x*1e3 | pres2alt x*1e5
        gueymard94_pw x*30 y*90 | bird_hulstrom80_aod_bb x y | kasten96_lt x y w
        angstrom_aod_at_lambda x 500 | tdew_from_rh x*30 y*90
    """,
    "pvlib.irradiance": """
        aoi 30 180 x*80 y*360 | beam_component 30 180 x*80 y*360 w*900 | isotropic x*80 y*200
        get_ground_diffuse x*80 y*900 | klucher 30 180 x*200 y*900 w*80 y*360
        haydavies 30 180 x*200 y*900 1367 w*80 y*360 | clearness_index x*900 y*80 1367
        reindl 30 180 x*200 y*900 y*990 1367 w*80 y*360 | clearsky_index x*900 y*900
    """,
    "pvlib.iam": "ashrae x*80 | physical x*80 | martin_ruiz x*80 | schlick x*80",
    "pvlib.temperature": """
        faiman x*900 y*30 w*9 | pvsyst_cell x*900 y*30 w*9 | ross x*900 y*30 45
        sapm_cell x*900 y*30 w*9 -3.5 -0.07 3
    """,
    "pvlib.pvsystem": "pvwatts_dc x*900 y*50 250 -0.004",
    "pvlib.inverter": "pvwatts x*250 250",
    "pvlib.solarposition": """
        declination_spencer71 x*365 | equation_of_time_spencer71 x*365
        solar_zenith_analytical 0.7 x y*0.4
    """,
    "numpy": """
        sinc x | unwrap x | polyval [1,2,3] x | cov a | i0 x | cross rgb rgb[::-1] | trapezoid x y
        isclose x y | corrcoef a | ediff1d x
    """,
    "numpy.polynomial.polynomial": "polyval x [1,2,3,4] | polyvander x 3",
    "numpy.polynomial.chebyshev": "chebval x [1,2,3,4]",
    "numpy.polynomial.legendre": "legval x [1,2,3,4]",
}


class LibraryCall(NamedTuple):
    module: str
    name: str
    expressions: list[str]

    def arguments(self, side: int) -> list[Any]:
        """Each array has side² elements, or pixels."""
        draw = np.random.default_rng(0).uniform
        shapes = dict.fromkeys("xyw", side**2) | dict.fromkeys("ab", (side, side))
        arrays = {name: draw(0.1, 1, shape) for name, shape in shapes.items()}
        arrays["rgb"] = draw(0.1, 1, (side, side, 3))
        return [eval(each, dict(arrays)) for each in self.expressions]


CALLS = [
    LibraryCall(module, name, expressions)
    for module, text in _CALLS.items()
    for line in text.strip().splitlines()
    for name, *expressions in map(str.split, line.split(" | "))
]
