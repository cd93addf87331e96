"""Networks, distributions, actors, exploration and recurrent modules."""

import lazy_loader

# Each name of the stub beside this file is imported on first use, so that an agent loads only what it acts with.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
