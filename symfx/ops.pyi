from ops import *  # noqa: F403
