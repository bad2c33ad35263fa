"""The settings of training frameworks."""
