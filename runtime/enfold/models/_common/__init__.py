"""What the providers' adapters share."""
