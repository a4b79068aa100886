"""Sparse autoencoders and transcoders: train one, score it, and read its latents."""

from hooked_tabular.sae.dictionary import Dictionary, Home

__all__ = ["Dictionary", "Home"]
