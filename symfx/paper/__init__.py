"""The experiment of Courbariaux, Bengio and David (arXiv:1412.7024), for the `symfx` command."""
