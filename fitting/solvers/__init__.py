"""The fitter, and the folds that test it."""
