"""What users implement and receive: middleware, tools, models, requests and the run."""
