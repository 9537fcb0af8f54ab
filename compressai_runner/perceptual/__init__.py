"""Perceptual measures from other libraries: LPIPS, DISTS, FID, KID and VMAF."""
