"""The reports, the sweep of `vitrify bench`, and the command."""
