"""Results as rate-distortion curves: their files, published anchors and BD-rate. No torch."""
