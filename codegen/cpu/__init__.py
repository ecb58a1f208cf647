"""The CPU target: fused vector loops on a pool of threads."""
