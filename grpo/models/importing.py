"""Importing transformers without what this project never uses."""

import sys


def import_transformers_lightly() -> None:
    """It would import scikit-learn, which MLflow installs, for assisted decoding alone: 2 s and 130 MB."""
    if "sklearn" not in sys.modules:
        sys.modules["sklearn"] = None  # type: ignore[assignment]
        try:
            import transformers.generation.utils  # noqa: F401
        finally:
            del sys.modules["sklearn"]
