"""Compiles a module's source to a shared library: preprocess, rewrite, compile and link."""

from __future__ import annotations

import json
import platform
import re
import tempfile
from pathlib import Path

from gpuflow import cache
from gpuflow.backends.cpu.host import diagnostics, variables
from gpuflow.backends.cpu.host.native import INCLUDE, fingerprint
from gpuflow.backends.cpu.host.rewrite import Rewrite
from gpuflow.backends.cpu.host.tokens import Tokens
from gpuflow.backends.toolchain import CompilerFailure, Toolchain
from gpuflow.kernels import options, sources
from gpuflow.kernels.compile import versions
from gpuflow.kernels.limits import generation
from gpuflow.kernels.model import Module
from gpuflow.kernels.unit import GENERATED_FILE

#: The toolkit's headers whose device side the prelude has. They must hide any real ones on the system.
_COVERED_BY_PRELUDE = (
    "builtin_types.h", "cuda.h", "cuda_profiler_api.h", "cuda_runtime.h", "cuda_runtime_api.h",
    "device_atomic_functions.h", "device_functions.h", "device_launch_parameters.h", "device_types.h",
    "driver_types.h", "host_defines.h", "math_functions.h", "vector_functions.h", "vector_types.h",
)  # fmt: skip
#: libcu++ headers that stand for the host's own.
_STANDARD_HEADER = re.compile(r"cuda/(?:std/|(?=(?:cmath|functional|type_traits|utility)$))(\w+)")
#: libcu++ has these in C++17 too; the host's library only from C++20.
_BACKPORTED = re.compile(r"<cuda/std/(bit|concepts|numbers|span)>")
_MISSING_HEADER = re.compile(r"fatal error: (?:'(.+)' file not found|(.+): No such file or directory)")
#: nvcc includes these of its own accord, and sources count on it.
_IMPLIED_BY_STD = ("cmath", "cstdlib", "limits", "type_traits", "utility")
#: NVRTC has no C library, so a source may have a constant of its own where that has a macro, such as M_PI.
_CONSTANT = re.compile(r"\b(?:constexpr|const|__constant__)\s[\w\s]*?\b([A-Z][A-Z_\d]+)\s*=")

# Signed overflow wraps and pointers alias, because CUDA code gets away with both.
_CODE_FLAGS = (
    "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math", "-fno-builtin-printf",
    "-fstack-clash-protection", "-ffunction-sections", "-fdata-sections", "-fno-plt",
    "-fno-delete-null-pointer-checks",
)  # fmt: skip
_GCC_FLAGS = ("-fpermissive", "-fno-gnu-unique", "-fno-diagnostics-show-caret")
#: Otherwise each use of threadIdx is a call into the dynamic loader.
_X86_GCC_FLAGS = ("-mtls-dialect=gnu2",)
_CLANG_FLAGS = ("-Wno-everything", "-fdelayed-template-parsing", "-fno-caret-diagnostics", "-ferror-limit=0")
_LINK_FLAGS = (
    "-shared",
    "-Wl,--gc-sections,--as-needed,-z,defs,-Bsymbolic,-T,link.ld",
    "-Wl,--wrap=printf,--wrap=__assert_fail,--wrap=abort,--wrap=clock",
)
#: Without its table of constructors, loading the library runs none of the source's static initialisers.
_LINKER_SCRIPT = (
    "SECTIONS { /DISCARD/ : { *(.init_array .init_array.* .ctors .ctors.*) } } INSERT AFTER .text;"
)


def library_for(module: Module, toolchain: Toolchain) -> bytes:
    """Its kernels are in the order of their names, and its variables as ``variables.nameable`` has them."""

    def make() -> bytes:
        with tempfile.TemporaryDirectory(prefix="gpuflow-") as folder:
            return _Build(module, toolchain, Path(folder)).run()

    return cache.cached("host", cache.digest(module.key, fingerprint(toolchain)), make)


class _Build:
    def __init__(self, module: Module, toolchain: Toolchain, folder: Path) -> None:
        self.module = module
        self.toolchain = toolchain
        self.folder = folder
        self.flags, self.macros = options.parse_options(module.source.options)
        texts = [module.source.text, *(path.read_text(errors="replace") for path in module.headers)]
        self.code = sources.without_comments("\n".join(texts))
        is_modern = "--std=c++20" in self.flags or _BACKPORTED.search(self.code)
        self.standard = "-std=gnu++20" if is_modern else "-std=gnu++17"
        #: Headers that only the device compiler has, and that were left empty.
        self.absent: list[str] = []

    def run(self) -> bytes:
        rewrite = Rewrite(Tokens(self._preprocess(), str(INCLUDE)), GENERATED_FILE)
        (self.folder / "link.ld").write_text(_LINKER_SCRIPT)
        arguments = [
            self.standard,
            *_CODE_FLAGS,
            *(_CLANG_FLAGS if self.toolchain.is_clang else _GCC_FLAGS),
            *(_X86_GCC_FLAGS if platform.machine() == "x86_64" and not self.toolchain.is_clang else ()),
            f"-ffp-contract={'off' if '--fmad=false' in self.flags else 'fast'}",
            *("unit.ii", "-o", "unit.so"),
            *_LINK_FLAGS,
        ]
        causes: list[tuple[set[str], diagnostics.Error]] = []
        while True:
            (self.folder / "unit.ii").write_bytes(rewrite.text().encode(errors="surrogateescape"))
            try:
                self.toolchain.run(arguments, self.folder)
                return (self.folder / "unit.so").read_bytes()
            except CompilerFailure as failure:
                errors = diagnostics.parse(failure.log)
            clashes = [
                error.subject or rewrite.names_at(*error.places[0]) for error in errors if error.is_clash
            ]
            if rewrite.rename(set().union(*clashes)):
                continue
            if any(GENERATED_FILE in dict(error.places) for error in errors) and rewrite.rename_kernels():
                continue
            dropped = [(rewrite.drop_bystander(*error.places[0]), error) for error in errors if error.places]
            if not any(names for names, _ in dropped):
                # A declaration that is now missed was no bystander, and its own error says more.
                missed = set(re.findall(r"\w+", " ".join(error.text for error in errors)))
                earlier = [error for names, error in causes if names & missed]
                raise diagnostics.explain([*earlier, *errors], self.module, self.absent)
            causes += dropped

    def _preprocess(self) -> str:
        source = self.module.source
        (self.folder / "source").mkdir()
        (self.folder / "source/unit.cpp").write_text(self._unit(), encoding="utf-8", errors="replace")
        for header in _COVERED_BY_PRELUDE:
            self._supply(header, "")
        arguments: list[str | Path] = [
            "-E",
            self.standard,
            "source/unit.cpp",
            "-I",
            INCLUDE,
            "-I",
            "supplied",
        ]
        if home := sources.home_folder(source):
            arguments += ["-iquote", home]
        for folder in source.include:
            arguments += ["-I", folder.absolute()]
        while True:
            try:
                return self.toolchain.run(arguments, self.folder)
            except CompilerFailure as failure:
                found = _MISSING_HEADER.search(failure.log)
                if not found or not self._stand_in_for(found[1] or found[2]):
                    raise diagnostics.explain(
                        diagnostics.parse(failure.log), self.module, self.absent
                    ) from None

    def _stand_in_for(self, header: str) -> bool:
        """The device compiler found this header, so it is the toolkit's: most likely for host code alone."""
        if header.startswith("/") or ".." in header or (self.folder / "supplied" / header).is_file():
            return False
        if standard := _STANDARD_HEADER.fullmatch(header):
            real = f"#if __has_include(<{standard[1]}>)\n#include <{standard[1]}>\n#endif\n"
            self._supply(header, real + "#include <gpuflow/libcudacxx.h>\n")
        else:
            self._supply(header, "")
            self.absent.append(header)
        return True

    def _supply(self, header: str, text: str) -> None:
        path = self.folder / "supplied" / header
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def _unit(self) -> str:
        source = self.module.source
        file = diagnostics.source_file(source)
        uses_std = re.search(r"(?<!cuda::)\bstd\b", self.code)
        defines = "".join(options.define_line(name, value) for name, value in source.defines) + self.macros
        own_constants = _CONSTANT.findall(self.code) if self.module.compiler == "nvrtc" else []
        # Those that headers act on go first; a short name such as N or T would break the headers.
        early = "".join(re.findall(r"^#\w+ NDEBUG\b.*\n", defines, re.MULTILINE))
        return (
            f"{early}#include <gpuflow/prelude.h>\n"
            + "".join(f"#include <{header}>\n" for header in _IMPLIED_BY_STD if uses_std)
            + "".join(f"#undef {name}\n" for name in own_constants)
            + "".join(f"#define {name} {value}\n" for name, value in self._predefined().items())
            + f"{defines}#line 1 {json.dumps(file, ensure_ascii=False)}\n{source.text}\n\n"
            + f'#line 1 "{GENERATED_FILE}"\n{self._exports()}'
        )

    def _predefined(self) -> dict[str, int]:
        arch = 10 * generation(self.module.arch)
        version = re.search(r"release (\d+)\.(\d+)", self.module.ptx)
        major, minor = map(int, version.groups() if version else versions()["NVRTC"].split("."))
        return {
            "__CUDACC__": 1,
            "__NVCC__" if self.module.compiler == "nvcc" else "__CUDACC_RTC__": 1,
            "__CUDA_ARCH__": arch,
            "__CUDA_ARCH_LIST__": arch,
            "__CUDACC_VER_MAJOR__": major,
            "__CUDACC_VER_MINOR__": minor,
            "CUDART_VERSION": major * 1000 + minor * 10,
            "CUDA_VERSION": major * 1000 + minor * 10,
        }

    def _exports(self) -> str:
        """After the variables comes the address of the library itself."""
        kernels = "".join(f"GPUFLOW_KERNEL({function}),\n" for function in sorted(self.module.kernels))
        names = variables.nameable(self.module)
        addresses = "".join(f"__builtin_addressof(::{name}),\n" for name in names)
        return (
            f"static const gpuflow_kernel_entry gpuflow_kernels[] = {{\n{kernels}{{}}}};\n"
            f"static const volatile void* const gpuflow_variables[] = {{\n{addresses}__ehdr_start}};\n"
            'extern "C" __attribute__((__visibility__("default")))\n'
            "const gpuflow_export_table gpuflow_exports =\n"
            "{gpuflow_kernels, gpuflow_variables, __ehdr_start, __etext};\n"
        )
