"""Numerical methods written in ATen's plain operations, which both targets compile."""
