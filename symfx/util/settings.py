"""The global settings."""


class Config:
    """`floatX` is the dtype of new float inputs, and of Python floats that meet no float tensor.

    Functions made while `format_analysis` is false multiply fixed-point values as floats.
    Those made while `fusion` is false give each op a kernel of its own, which helps to find a fault.
    """

    __slots__ = ("_float", "format_analysis", "fusion")

    def __init__(self) -> None:
        self._float = "float32"
        self.format_analysis = self.fusion = True

    @property
    def floatX(self) -> str:
        return self._float

    @floatX.setter
    def floatX(self, dtype: str) -> None:
        if dtype not in ("float16", "float32", "float64"):
            raise ValueError(f"floatX must be 'float16', 'float32' or 'float64', not {dtype!r}")
        self._float = str(dtype)


config = Config()
