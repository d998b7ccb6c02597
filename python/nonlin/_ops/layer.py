"""The base of the layers that are objects because they have a `backward`."""


class Layer:
    def __init__(self, name: str, doc: str | None = None) -> None:
        self.__name__ = self.__qualname__ = name
        self.__module__ = "nonlin"
        self.__doc__ = doc or self.__doc__

    def __repr__(self) -> str:
        return f"<nonlin layer {self.__name__}>"

    def __reduce__(self) -> str:
        return self.__name__
