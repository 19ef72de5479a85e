"""What a run does: the phases, a model call, and the tool calls of a reply."""
