"""The algorithms, one file each. A recipe turns a step's tasks into episodes; the harness does the rest."""

from forge.harness.recipe import Recipe, Run

__all__ = ["Recipe", "Run"]
