"""Dynamo's guards, in a form that another process can read, and that is checked in one pass.

`translate.py` restates them as a `Program` (`program.py`), and `checking.py` runs that.
"""
