"""A model, its data and its stages in one YAML file."""
