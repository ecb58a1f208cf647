"""Looking into a program: comparing its kernels with NumPy, and timing them."""
