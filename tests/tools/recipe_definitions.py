"""Today's recipes in NumPy and ml_dtypes, written from their definitions. Rows run along the sum."""

import ml_dtypes
import numpy as np
import scipy.linalg

F = np.float32
BIG = np.finfo(F).max
E2M1, E4M3, E5M2 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def nearest(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(dtype).astype(F)


def tile_peaks(x, rows, columns):
    peaks = np.empty_like(x)
    for i in range(0, len(x), rows):
        for j in range(0, x.shape[1], columns):
            peaks[i : i + rows, j : j + columns] = abs(x[i : i + rows, j : j + columns]).max()
    return peaks


@np.errstate(all="ignore")
def nvfp4(x, rows=1):
    up = min(F(2688) / abs(x).max(), BIG) or F(1)
    down = F(1) / up
    scales = nearest(tile_peaks(x, rows, 16) * (up * F(1 / 6)), E4M3)
    return nearest(x * np.minimum(F(1) / (scales * down), BIG), E2M1) * scales * down


def deepseek_parts(x, rows=1):
    scales = np.maximum(tile_peaks(x, rows, 128), F(1e-4)) / F(448)
    return nearest(x / scales, E4M3), scales


def deepseek(x, rows=1):
    return np.multiply(*deepseek_parts(x, rows))


def rceil(x):
    ratios = np.float64(tile_peaks(x, 1, 32) / F(448))
    scales = F(2 ** np.ceil(np.log2(np.maximum(ratios, 2.0**-127))))
    return nearest(x / scales, E4M3) * scales


def by_tensor(x, dtype=E4M3):
    scale = abs(x).max() / F(ml_dtypes.finfo(dtype).max)
    return nearest(x / scale, dtype) * scale


def rotated(x):
    signs = [1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1]
    runs = np.pad(x, [(0, 0), (0, -x.shape[1] % 16)]).reshape(len(x), -1, 16)
    return F(runs @ (np.diag(signs) @ scipy.linalg.hadamard(16) / 4)).reshape(len(x), -1)


def by_role(x, w, dy):
    return {"forward": (x, w), "input_grad": (dy, w), "weight_grad": (x, dy)}


def bfloat16(x):
    return nearest(x, ml_dtypes.bfloat16)


RECIPES = {
    "nvfp4": by_role(nvfp4, lambda w: nvfp4(w, 16), nvfp4)
    | {"weight_grad": (lambda x: nvfp4(rotated(x)),) * 2},
    "deepseek_fp8": by_role(deepseek, lambda w: deepseek(w, 128), deepseek),
    "mxfp8_rceil": by_role(rceil, rceil, rceil),
    "fp8": by_role(by_tensor, by_tensor, lambda dy: by_tensor(dy, E5M2)),
    "bfloat16": by_role(bfloat16, bfloat16, bfloat16),
}
RECIPES["fp8_delayed"] = RECIPES["fp8"]  # in its first step


def operands(name, x, w, dy):
    """For each product of `x @ w`, its two rounded operands, with the summed axis last."""
    pairs = {"forward": (x, w.T), "input_grad": (dy, w), "weight_grad": (x.T, dy.T)}
    return {
        kind: [rounding(own) for rounding, own in zip(RECIPES[name][kind], pair, strict=True)]
        for kind, pair in pairs.items()
    }


def products(name, x, w, dy):
    return [np.float64(a) @ np.float64(b).T for a, b in operands(name, x, w, dy).values()]
