"""Which layer gets which scheme: by patterns, calibration and timing."""
