"""`vitrify.export`. `driver.py` has the order of the steps."""
