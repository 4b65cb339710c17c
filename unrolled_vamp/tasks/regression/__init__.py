"""Estimators for scikit-learn."""

try:
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        "VAMPRegressor and VAMPClassifier need scikit-learn: pip install 'unrolled-vamp[sklearn]'"
    ) from error
