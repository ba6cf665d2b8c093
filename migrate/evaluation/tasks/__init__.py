"""Score the answers of classifiers, detectors and segmenters."""
