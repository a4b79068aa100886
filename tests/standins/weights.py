import torch


@torch.no_grad()
def randomise(module, writers=(), leave=(), seed=0):
    """Fresh upstream modules start some maps at zero and ignore their input, so redraw them all.

    Maps that write to the stream are halved: at full size, a deep random stack forgets its input.
    """
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if not tensor.is_floating_point() or name.endswith(tuple(leave)):
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim < 2:
            tensor.copy_(0.1 * noise + (tensor == 1).all())  # norm weights stay near 1
        else:
            gain = 0.5 if name.endswith(tuple(writers)) else 1
            tensor.copy_(noise * gain / tensor.shape[-1] ** 0.5)
    return module
