"""Work that calls real libraries as their users would, each piece with one small planted bug.

A workload is a function of `bug` that returns a dict. Its options hold no number: only the rules
that docs/values.md gives for its kind of result. Every third one is held out from tuning.
"""

import numpy as np

from pytest_numgold import up_to

WORKLOADS = {}


def workload(**options):
    def register(function):
        WORKLOADS[function.__name__] = (function, options)
        return function

    return register


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def dataset(name, scaled=True):
    from sklearn import datasets

    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return ((x - x.mean(0)) / x.std(0) if scaled else x), y


def photograph():
    from skimage import data

    return data.camera()[100:228, 180:308] / 255


def water(bug, basis="6-31g"):
    from pyscf import gto

    atoms = f"O 0 0 0.1173; H 0 0.7572 -0.4692; H 0 {-0.7573 if bug else -0.7572} -0.4692"
    return gto.M(atom=atoms, basis=basis, verbose=0)


@workload(compare={"components": up_to.sign(axis=1)})
def pca(bug):
    from sklearn.decomposition import PCA

    x, _ = dataset("digits", scaled=False)
    model = PCA(8).fit(x[:-1] if bug else x)
    return {"components": model.components_, "variance": model.explained_variance_}


@workload(compare={"labels": up_to.labels(), "centres": up_to.order(axis=0)}, bitwise=False)
def kmeans(bug):
    from sklearn.cluster import KMeans

    x = normal(0, 3000, 5) + 4 * np.repeat(normal(1, 6, 5), 500, axis=0)
    model = KMeans(6, n_init=3, random_state=0).fit(x.astype("f4").astype("f8") if bug else x)
    return {"labels": model.labels_, "centres": model.cluster_centers_, "inertia": model.inertia_}


@workload()
def logistic_regression(bug):
    from sklearn.linear_model import LogisticRegression

    x, y = dataset("breast_cancer")
    model = LogisticRegression(C=1.01 if bug else 1.0).fit(x, y)
    return {"coef": model.coef_, "probabilities": model.predict_proba(x[:50])}


@workload()
def ridge_float32(bug):
    from sklearn.linear_model import Ridge

    x, y = dataset("diabetes")
    model = Ridge(1.1 if bug else 1.0).fit(x.astype("f4"), y.astype("f4"))
    return {"coef": model.coef_, "intercept": model.intercept_}


@workload()
def lasso(bug):
    from sklearn.linear_model import Lasso

    x, y = dataset("diabetes")
    model = Lasso(0.5001 if bug else 0.5).fit(x, y)
    return {"coef": model.coef_, "n_iter": model.n_iter_}


@workload()
def gaussian_process(bug):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    x = np.sort(normal(2, 40, 1), axis=0)
    model = GaussianProcessRegressor(kernels.RBF(), alpha=0.0101 if bug else 0.01)
    model.fit(x, np.sin(3 * x[:, 0]) + 0.1 * normal(3, 40))
    mean, deviation = model.predict(np.linspace(-2, 2, 30)[:, None], return_std=True)
    return {"mean": mean, "deviation": deviation}


@workload()
def gaussian_mixture(bug):
    from sklearn.mixture import GaussianMixture

    x, _ = dataset("iris")
    model = GaussianMixture(3, reg_covar=1e-5 if bug else 1e-6, random_state=0).fit(x)
    return {"means": model.means_, "covariances": model.covariances_, "n_iter": model.n_iter_}


@workload()
def support_vectors(bug):
    from sklearn.svm import SVC

    x, y = dataset("wine")
    model = SVC(gamma=0.0501 if bug else 0.05).fit(x, y)
    return {"decision": model.decision_function(x), "predicted": model.predict(x)}


@workload()
def matrix_factorisation(bug):
    from sklearn.decomposition import NMF

    x, _ = dataset("digits", scaled=False)
    model = NMF(6, init="nndsvda", max_iter=600, random_state=0).fit(x[: 299 if bug else 300])
    return {"components": model.components_, "error": model.reconstruction_err_}


@workload(compare={"vectors": up_to.eigenspaces("values")})
def ring_eigenproblem(bug):
    from scipy.linalg import eigh

    hopping = np.roll(np.eye(24), 1, axis=0)
    hopping[0, -1] += 1e-6 * bug
    values, vectors = eigh(2 * np.eye(24) - hopping - hopping.T)
    return {"values": values, "vectors": vectors}


@workload(compare={"vectors": up_to.sign(axis=0)})
def sparse_eigenproblem(bug):
    from scipy.sparse import diags, linalg

    potential = np.linspace(-6, 6, 300, dtype="f4" if bug else "f8").astype("f8") ** 2
    matrix = diags([-600.0, 1200 + potential, -600.0], [-1, 0, 1], (300, 300), "csc")
    values, vectors = linalg.eigsh(matrix, 4, sigma=0, v0=normal(4, 300))
    return {"values": values, "vectors": vectors}


@workload()
def conjugate_gradients(bug):
    from scipy.sparse import diags, kronsum, linalg

    line = diags([-1.0, 2.00001 if bug else 2.0, -1.0], [-1, 0, 1], (30, 30))
    matrix, source, steps = kronsum(line, line, "csr"), normal(5, 900), []
    solution, _ = linalg.cg(matrix, source, rtol=1e-10, callback=steps.append)
    return {"solution": solution, "iterations": len(steps)}


@workload(ignore=["nfev", "njev", "nit", "message", "hess_inv", "jac"])
def bfgs(bug):
    from scipy.optimize import minimize, rosen, rosen_der

    pull = 0.1001 if bug else 0.1
    result = minimize(
        lambda x: (rosen(x) + pull * x @ x, rosen_der(x) + 2 * pull * x), np.zeros(6), jac=True
    )
    return dict(result)


@workload()
def curve_fit(bug):
    from scipy.optimize import curve_fit

    t = np.linspace(0, 4, 80)
    y = 2.5 * np.exp(-1.3 * t) + 0.5 + 0.05 * normal(6, 80)
    end = -1 if bug else None
    best, covariance = curve_fit(lambda t, a, b, c: a * np.exp(-b * t) + c, t[:end], y[:end])
    return {"parameters": best, "covariance": covariance}


@workload()
def stiff_ode(bug):
    from scipy.integrate import solve_ivp

    def rates(t, y):
        slow, middle, fast = (0.04001 if bug else 0.04) * y[0], 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return [middle - slow, slow - middle - fast, fast]

    times = np.geomspace(1e-3, 1e3, 20)
    found = solve_ivp(rates, (0, 1e3), [1, 0, 0], "BDF", times, rtol=1e-7, atol=1e-11)
    return {"y": found.y, "nfev": found.nfev}


@workload()
def orbit(bug):
    from scipy.integrate import solve_ivp

    def gravity(t, y):
        return np.r_[y[2:], -y[:2] / (y[:2] @ y[:2] + 1e-8 * bug) ** 1.5]

    found = solve_ivp(gravity, (0, 30), [1, 0, 0, 1.2], "DOP853", np.arange(31), rtol=1e-9)
    return {"y": found.y}


@workload()
def quadrature(bug):
    from scipy import integrate, special

    end = 39.9999 if bug else 40
    value, _ = integrate.quad(lambda x: special.j0(x) / (1 + x), 0, end, limit=200)
    return {"value": value}


@workload()
def power_spectrum(bug):
    from scipy import signal

    wave = (np.sin(0.3 * np.arange(8192)) + 0.01 * normal(7, 8192)).astype("f4")
    window = signal.get_window("hann", 256, fftbins=not bug)
    return {"power": signal.welch(wave, window=window)[1]}


@workload()
def band_pass(bug):
    from scipy import signal

    sections = signal.butter(6, [0.02, 0.1], "bandpass", output="sos")
    return {"filtered": signal.sosfiltfilt(sections, normal(8, 2000), padlen=38 if bug else 39)}


@workload()
def radial_basis(bug):
    from scipy.interpolate import RBFInterpolator

    points = normal(9, 120, 2)
    model = RBFInterpolator(points, np.sin(points).sum(1), smoothing=1e-5 if bug else 0)
    return {"values": model(0.8 * normal(10, 40, 2))}


@workload()
def propagator(bug):
    from scipy.linalg import expm

    matrix = normal(11, 30, 30)
    hamiltonian = (matrix + matrix.T).astype("f4" if bug else "f8").astype("f8")
    step = expm(-1j * hamiltonian)
    return {"step": step, "unitarity": step @ step.conj().T - np.eye(30)}


@workload()
def distribution_fit(bug):
    from scipy import stats

    sample = np.exp(0.5 * normal(12, 400))
    test = stats.ttest_ind(sample[:150], sample[150:], equal_var=bug)
    return {"gamma": np.array(stats.gamma.fit(sample, floc=0), float), "p": test.pvalue}


@workload()
def least_squares(bug):
    from statsmodels.datasets import longley
    from statsmodels.regression.linear_model import OLS

    data = longley.load_pandas()
    x = np.c_[np.ones(16), data.exog.to_numpy("f4" if bug else "f8")]
    fit = OLS(data.endog.to_numpy(), x).fit()
    return {"params": fit.params, "errors": fit.bse, "p": fit.pvalues}


@workload()
def poisson_regression(bug):
    from statsmodels.genmod import families
    from statsmodels.genmod.generalized_linear_model import GLM

    x = np.c_[np.ones(500), normal(13, 500, 3)]
    y = np.round(np.exp(x @ [1, 0.3, -0.2, 0.1] + 0.3 * normal(14, 500)))
    fit = GLM(y, x, families.Poisson(), offset=np.full(500, 1e-5 * bug)).fit()
    return {"params": fit.params, "errors": fit.bse, "deviance": fit.deviance}


@workload()
def arima(bug):
    from scipy.signal import lfilter
    from statsmodels.tsa.arima.model import ARIMA

    series = lfilter([1, 0.4], [1, -0.7], normal(15, 200))
    fit = ARIMA(series[int(bug) :], order=(1, 0, 1)).fit()
    return {"params": fit.params, "forecast": fit.forecast(5), "likelihood": fit.llf}


@workload()
def seasonal_decomposition(bug):
    from statsmodels.tsa.seasonal import STL

    months = np.arange(144)
    series = 300 + 0.1 * months + 3 * np.sin(np.pi * months / 6) + 0.3 * normal(16, 144)
    fit = STL(series, 12, low_pass=15 if bug else 13, robust=True).fit()
    return {"trend": fit.trend, "seasonal": fit.seasonal}


@workload()
def thumbnail(bug):
    from skimage import filters, transform, util

    blurred = filters.gaussian(photograph(), 1.6 if bug else 1.5)
    return {"image": util.img_as_ubyte(transform.resize(blurred, (64, 64), anti_aliasing=False))}


@workload()
def denoising(bug):
    from skimage import metrics, restoration

    noisy = (photograph() + 0.1 * normal(17, 128, 128)).astype("f4")
    clean = restoration.denoise_tv_chambolle(noisy, weight=0.101 if bug else 0.1)
    similarity = metrics.structural_similarity(clean, photograph().astype("f4"), data_range=1)
    return {"image": clean, "similarity": similarity}


@workload()
def regions(bug):
    from skimage import filters, measure

    image = filters.gaussian(photograph(), 2)
    found = measure.label(image > filters.threshold_otsu(image, 255 if bug else 256))
    return measure.regionprops_table(found, image, ("area", "centroid", "intensity_mean"))


@workload(compare={"orbitals": up_to.sign(axis=0)}, bitwise=False)
def hartree_fock(bug):
    field = water(bug).RHF().run()
    return {"energy": field.e_tot, "levels": field.mo_energy, "orbitals": field.mo_coeff}


@workload(bitwise=False)
def density_functional(bug):
    field = water(bug, "sto-3g").RKS(xc="pbe")
    field.grids.level = 1
    return {"energy": field.kernel(), "dipole": field.dip_moment(verbose=0)}


@workload(bitwise=False)
def forces(bug):
    field = water(bug).RHF().run()
    return {"gradient": field.Gradients().kernel(), "correlation": field.MP2().kernel()[0]}


@workload()
def tabular_statistics(bug):
    import pandas as pd

    frame = pd.DataFrame({"group": np.arange(5000) % 7, "x": 1e3 + normal(18, 5000)})
    deviations = frame.groupby("group")["x"].std(ddof=0 if bug else 1)
    return {"by_group": deviations.to_numpy(), "rolling": frame["x"].rolling(50).var()[49:].values}


HELD_OUT = list(WORKLOADS)[2::3]
