"""The `kqn-dist` process."""

import gc


def main() -> None:
    # PyTorch and MLflow load a million objects that stay to the end. Searching them for cycles while they
    # load, again as they age, and once more at exit, would take a quarter of a small command's time.
    gc.set_threshold(50_000, 100)
    from kqn_dist.cli.app import app

    try:
        app(prog_name="kqn-dist")
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
