from codegen import *  # noqa: F403
