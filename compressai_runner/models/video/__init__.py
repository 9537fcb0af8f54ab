"""The three methods by which a video model is called, and the adapter that gives ssf2020 those."""
