import torch

from hooked_tabular import sae
from hooked_tabular.sae import sites


def random_dictionary(model, site, rows="test", tokens="label", transcoder=False, n=6, k=3):
    width = sites.find(model, site, rows, tokens).region.width
    generator = torch.Generator().manual_seed(0)
    W_enc, b_enc, W_dec, b_dec = (
        torch.randn(shape, generator=generator) / width**0.5
        for shape in ((width, n), (n,), (n, width), (width,))
    )
    home = sae.Home(site, rows, tokens, model.weights_hash(), model.cfg.family)
    return sae.Dictionary(W_enc, b_enc + 1, 3 * W_dec, b_dec, k=k, transcoder=transcoder, home=home)
