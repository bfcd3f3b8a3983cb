"""Loads this study's fixtures."""

pytest_plugins = ["fixtures.models", "fixtures.prompt_sets"]
