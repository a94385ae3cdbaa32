"""The C and C++ library headers, which NVRTC lacks. The files are in ``include/standard``."""

from __future__ import annotations

import functools

from gpuflow.kernels.toolkit import OWN_HEADERS

#: Headers that libcu++ implements, and that only need to appear in namespace ``std``.
_FROM_LIBCUDACXX = ("array", "bit", "complex", "functional", "limits", "tuple", "type_traits", "utility")
#: Headers of which NVRTC has all the device-side content built in.
_BUILT_IN = ("cuda.h", "device_launch_parameters.h", "device_functions.h", "memory.h")


@functools.cache
def headers() -> dict[str, str]:
    """The text of each header, by the name under which it is included."""
    texts = dict.fromkeys(_BUILT_IN, "")
    for name in _FROM_LIBCUDACXX:
        texts[name] = f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}\n"
    for path in sorted((OWN_HEADERS / "standard").glob("*.h")):
        text = path.read_text(encoding="utf-8")
        texts.update(dict.fromkeys(text.partition("\n")[0].removeprefix("// Serves:").split(), text))
    return texts
