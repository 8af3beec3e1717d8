"""What one model is: its config, and what its files say."""
