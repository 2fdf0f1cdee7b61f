"""The three ways by which a model reaches the lowering."""
