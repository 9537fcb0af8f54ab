"""Training data: endless streams of random crops, and the cache of decoded images."""
