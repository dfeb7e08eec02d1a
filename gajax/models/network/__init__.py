"""Dense and recurrent networks."""
