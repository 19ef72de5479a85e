"""Model calls through the providers' batch APIs."""

INPUT_KEY = "batch_key"  # in the state of a run that a batch started: the key of its input
