"""The real world into measurements and tensor lifetimes. torch is optional."""
