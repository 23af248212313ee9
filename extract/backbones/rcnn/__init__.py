"""The R-CNN, built and run through MMDetection."""
