"""The tasks, models and trainer behind the `mer-plugin` command. Not a stable API."""
