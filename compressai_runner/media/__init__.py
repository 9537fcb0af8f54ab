"""What is being compressed: images and clips, and the format of their samples."""
