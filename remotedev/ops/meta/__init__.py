"""Predicts the shapes, strides and dtypes of an op's results."""
