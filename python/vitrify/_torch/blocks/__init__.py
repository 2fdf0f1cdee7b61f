"""Has Dynamo trace a repeated block twice, and copies that trace for the others.

Dynamo uses one trace for every instance of a model that passes its guards. This does the same
within a trace: a block gets an earlier block's nodes, and its guards on the block's own values, if
it passes them. `reuse.py` decides, from what `recording.py` saw, and `rebasing.py` says what stands
in one block for a value of another.
"""
