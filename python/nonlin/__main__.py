"""`python -m nonlin` prints `nonlin.info()`."""

from nonlin import info


def _print_info() -> None:
    for key, value in info().items():
        if isinstance(value, dict):
            print(f"{key}:", *(f"  {name}: {state}" for name, state in value.items()), sep="\n")
        else:
            print(f"{key}: {', '.join(value) if isinstance(value, tuple) else value}")


if __name__ == "__main__":
    _print_info()
