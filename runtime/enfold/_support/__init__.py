"""Plumbing that knows nothing of agents: tasks, queues, the loops' back ends and late imports."""
