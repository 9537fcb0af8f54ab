"""Converts between R, G and B and Y, Cb and Cr, as floats. Chroma is 0 for gray."""

from torch import Tensor

#: The shares of red and blue in luma.
MATRICES = {"bt709": (0.2126, 0.0722), "bt601": (0.299, 0.114), "bt2020": (0.2627, 0.0593)}
Three = tuple[Tensor, Tensor, Tensor]


def ycbcr_of(red: Tensor, green: Tensor, blue: Tensor, *, matrix: str = "bt709") -> Three:
    of_red, of_blue = MATRICES[matrix]
    y = of_red * red + (1 - of_red - of_blue) * green + of_blue * blue
    return y, (blue - y) / (2 - 2 * of_blue), (red - y) / (2 - 2 * of_red)


def rgb_of(y: Tensor, cb: Tensor, cr: Tensor, *, matrix: str = "bt709") -> Three:
    of_red, of_blue = MATRICES[matrix]
    red, blue = y + 2 * (1 - of_red) * cr, y + 2 * (1 - of_blue) * cb
    return red, (y - of_red * red - of_blue * blue) / (1 - of_red - of_blue), blue
