"""Model calls through the providers' batch APIs."""
