"""Writes the generated parts of the manual, and adapts its links for the site."""
