"""Plain data, and the rules for it: state, histories, input, JSON and schemas."""
