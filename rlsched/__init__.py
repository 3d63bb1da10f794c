"""rlsched: a reinforcement-learning scheduler for tensor programs.

The names in `__init__.pyi` load on first use, so that `--help` and worker processes do not wait for torch.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
