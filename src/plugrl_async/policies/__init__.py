"""What chooses actions behind the server: an agent, a user's functions, or a saved model."""
