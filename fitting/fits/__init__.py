"""The fit of each family of constants."""
