"""The global settings."""


class Config:
    """The global settings, which `sx.config` holds.

    `floatX` is the dtype of new float inputs, and of Python floats that meet no float tensor.

    The others help to find a fault in the compiler. Functions that are made while `format_analysis`
    is false multiply fixed-point values as floats, and those made while `fusion` is false give each
    op a kernel of its own. While `verify_kernels` is true, each new kernel's IR is checked.
    """

    __slots__ = ("_float", "format_analysis", "fusion", "verify_kernels")

    def __init__(self) -> None:
        self._float = "float32"
        self.format_analysis = True
        self.fusion = True
        self.verify_kernels = False

    @property
    def floatX(self) -> str:
        """The default float dtype: "float16", "float32" or "float64"."""
        return self._float

    @floatX.setter
    def floatX(self, dtype: str) -> None:
        if dtype not in ("float16", "float32", "float64"):
            raise ValueError(f"floatX must be 'float16', 'float32' or 'float64', not {dtype!r}")
        self._float = str(dtype)


config = Config()
