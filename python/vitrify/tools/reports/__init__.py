"""`vitrify.explain`, `vitrify.profile` and `vitrify.find_divergence`."""
