"""Ops that read and write recurrent state where it lies: a convolution, and linear recurrences."""
