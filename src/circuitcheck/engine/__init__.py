"""Per-prompt values from a model. Only this package imports torch."""
