"""Workloads from solvers, signals, statistics and a pretrained model, with planted bugs."""

from functools import cache

import numpy as np
import scipy.integrate
import scipy.linalg
import scipy.signal
import scipy.sparse
import scipy.special
import torch
import transformers

from .core import workload


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def laplacian(n):
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (n, n))
    return scipy.sparse.kronsum(line, line).tocsr()


@workload("one_step_short")
def conjugate_gradients(bug):
    a, b = laplacian(150), noise(40, 150**2)
    x, r, p = np.zeros_like(b), b, b
    for _ in range(199 if bug else 200):
        step = r @ r / (p @ (a @ p))
        x, previous, r = x + step * p, r, r - step * (a @ p)
        p = r + (r @ r) / (previous @ previous) * p
    return {"x": x}


@workload("loose_tolerance")
def stiff_ode(bug):
    def robertson(t, y):
        slow, fast = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return [-slow, slow - fast, fast]

    times, rtol = np.geomspace(1e-3, 100, 30), 1e-5 if bug else 1e-7
    solution = scipy.integrate.solve_ivp(
        robertson, (0, 100), [1, 0, 0], "Radau", t_eval=times, rtol=rtol, atol=1e-12
    )
    return {"y": solution.y}


@workload("boundary", "tail_cut")
def heat_kernel(bug):
    generator = -laplacian(12).toarray()
    if bug == "boundary":
        generator[0, 0] += 1e-3
    kernel = scipy.linalg.expm(generator / 4)
    return {"k": np.where(kernel < 1e-13, 0, kernel) if bug == "tail_cut" else kernel}


@workload("via_float32")
def hilbert_eigenvalues(bug):
    matrix = scipy.linalg.hilbert(40)
    return {"w": np.linalg.eigvalsh(matrix.astype("f4").astype("f8") if bug else matrix)}


@workload("ridge")
def polynomial_fit(bug):
    x = np.linspace(0, 1, 400)
    design, y = np.vander(x, 11), np.sin(6 * x) + noise(41, 400) / 100
    if bug:
        design, y = np.vstack([design, 1e-7 * np.eye(11)]), np.append(y, np.zeros(11))
    return {"coefficients": np.linalg.lstsq(design, y)[0]}


@workload("cutoff", "no_padding")
def zero_phase_filter(bug):
    sections = scipy.signal.butter(8, 0.1001 if bug == "cutoff" else 0.1, output="sos")
    padding = None if bug == "no_padding" else "odd"
    return {"y": scipy.signal.sosfiltfilt(sections, noise(42, 5000), padtype=padding)}


@workload("weak_tone", "overlap")
def power_spectrum(bug):
    t = np.arange(2**14) / 1024
    weak = 1.1e-3 if bug == "weak_tone" else 1e-3
    signal = (
        np.sin(2 * np.pi * 50 * t) + weak * np.sin(2 * np.pi * 300 * t) + noise(43, 2**14) / 1e3
    )
    overlap = 255 if bug == "overlap" else 256
    return {"power": scipy.signal.welch(signal.astype("f4"), nperseg=512, noverlap=overlap)[1]}


@workload("via_float16")
def fft_round_trip_error(bug):
    x = torch.from_numpy(noise(44, 8, 1000)).float()
    back = torch.fft.irfft(torch.fft.rfft(x))
    return {"error": (back.half().float() if bug else back) - x}


@workload("biased", "one_pass")
def covariance(bug):
    x = noise(45, 20_000, 12) @ noise(46, 12, 12) + 1e4
    if bug == "one_pass":
        mean = x.mean(0)
        return {"c": (x.T @ x - len(x) * np.outer(mean, mean)) / (len(x) - 1)}
    return {"c": np.cov(x.T, bias=bug == "biased")}


@workload("one_minus_cdf")
def tail_probabilities(bug):
    z = noise(47, 60, 400) @ noise(48, 400) / 6
    return {"p": 1 - scipy.special.ndtr(z) if bug else scipy.special.ndtr(-z)}


@workload("penalty")
def logistic_regression(bug):
    x, w = noise(49, 3000, 20), np.zeros(20)
    y = x @ noise(50, 20) + 3 * noise(51, 3000) > 0
    for _ in range(12):
        p = scipy.special.expit(x @ w)
        gradient = x.T @ (p - y) + (1e-4 if bug else 0) * w
        w = w - np.linalg.solve((x.T * (p * (1 - p))) @ x, gradient)
    return {"w": w, "gradient": gradient}


@workload("process_noise")
def kalman_filter(bug):
    motion, sensor = np.eye(6) + np.eye(6, k=1) / 10, noise(52, 3, 6)
    state, spread = np.zeros(6), np.eye(6) * 100
    for reading in noise(53, 300, 3):
        state = motion @ state
        spread = motion @ spread @ motion.T + np.eye(6) * (1.001e-4 if bug else 1e-4)
        gain = np.linalg.solve(sensor @ spread @ sensor.T + np.eye(3), sensor @ spread).T
        state, spread = state + gain @ (reading - sensor @ state), spread - gain @ sensor @ spread
    return {"state": state, "spread": spread}


@cache
def minilm(**changes):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return transformers.AutoModel.from_pretrained(name, **changes).eval()


@workload("tanh_gelu", "eps")
def pretrained_encoder(bug):
    changes = {"tanh_gelu": {"hidden_act": "gelu_new"}, "eps": {"layer_norm_eps": 1e-5}, None: {}}
    model = minilm(**changes[bug])
    tokens = torch.from_numpy(np.random.default_rng(54).integers(1000, 20_000, (2, 16)))
    hidden, attention = model(tokens).last_hidden_state, model.encoder.layer[2].attention.self
    biases = [attention.query.bias, attention.key.bias]
    query, key = torch.autograd.grad(hidden[..., :8].square().mean(), biases)
    return {"hidden": hidden, "query_bias": query, "key_bias": key}


@workload("dead_head")
def pretrained_decoder_bf16(bug):
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    if bug:
        model.transformer.h[3].attn.c_proj.weight.data[64:128] = 0
    tokens = torch.tensor([[464, 2068, 7586, 21831, 18045, 625, 262, 16931]])
    with torch.no_grad():
        return {"logits": model(tokens).logits[0, -1]}
