"""Checkpoints after CheckFreq (Mohan, Phanishayee and Chidambaram, FAST 2021)."""
