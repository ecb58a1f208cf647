"""The one global setting."""


class Config:
    """`floatX` is the dtype of new float inputs, and of Python floats that meet no float tensor."""

    __slots__ = ("_float",)

    def __init__(self) -> None:
        self._float = "float32"

    @property
    def floatX(self) -> str:
        return self._float

    @floatX.setter
    def floatX(self, dtype: str) -> None:
        if dtype not in ("float32", "float64"):
            raise ValueError(f"floatX must be 'float32' or 'float64', not {dtype!r}")
        self._float = str(dtype)


config = Config()
