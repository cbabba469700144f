"""Optimizers for a head's weight. They compute its gradient inside the step, so it is never materialized."""

from fastloss.optim.optimizers import SGD, AdamW
from fastloss.optim.riemannian import RiemannianRMSprop

__all__ = ["SGD", "AdamW", "RiemannianRMSprop"]
