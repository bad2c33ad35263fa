"""Each result's plots."""
