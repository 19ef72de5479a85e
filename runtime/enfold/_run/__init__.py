"""What a run knows: its plan, its conversation, its position, its stream and its pauses."""
