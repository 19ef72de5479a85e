"""The `enfold` command."""
