from .codec import TwoPassCodec

__all__ = ["TwoPassCodec"]
