"""The embedded engine's sizes, which the memory plan reads too."""

MAX_ROWS = {"cpu": 128, "cuda": 512}  # beyond these, a pass takes as long per row as it would with fewer
CPU_CACHE_BYTES = 2 * 2**30
CACHE_SHARE = 0.8  # of the GPU memory that the engine has beside its weights; the rest is for activations
