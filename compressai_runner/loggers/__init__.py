"""Where metrics, pictures and artifacts go."""
