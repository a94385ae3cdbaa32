"""Large copies on the host, on several threads: one core moves a fifth of what the link can."""

from gpuflow.backends.copier.copier import Copier

__all__ = ["Copier"]
