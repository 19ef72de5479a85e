"""How a run starts: its description, the runner, and what an open agent holds."""
