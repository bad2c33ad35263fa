"""The work behind refit, calibrate, predict, bound and inspect."""
