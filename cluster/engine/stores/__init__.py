"""What a worker keeps in host memory."""
