"""`vitrify accuracy`: what a scheme does to a model's answers on real data."""
