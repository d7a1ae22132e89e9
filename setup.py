"""Builds the C kernel. pyproject.toml has all the rest.

The kernel is a plain library that ctypes loads. It knows nothing of Python, so one wheel serves every version.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

KERNELS = Path("policies/kvplugins_policies/kernels")
IS_FOR_WINDOWS = sysconfig.get_platform() == "win-amd64"


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """The name that kernels/cpu.py loads."""
        return os.path.join(*fullname.split(".")) + (".dll" if IS_FOR_WINDOWS else ".so")

    def build_extension(self, extension: Extension) -> None:
        if IS_FOR_WINDOWS:
            self.build_for_windows(extension)
        else:
            super().build_extension(extension)

    def build_for_windows(self, extension: Extension) -> None:
        """With the Clang in ziglang. Without a target, that would build for this very processor."""
        library = Path(self.get_ext_fullpath(extension.name))
        built = Path(self.build_temp, library.name)  # the linker leaves other files beside it
        built.parent.mkdir(parents=True, exist_ok=True)
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-shared", "-s"]
        if subprocess.run([*compiler, *extension.extra_compile_args, *extension.sources, "-o", built]).returncode:
            raise CompileError("ziglang is missing, or could not compile the kernel")
        library.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(built), str(library))


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        _, _, platform = super().get_tag()
        return "py3", "none", platform


kernel = Extension(
    "kvplugins_policies.kernels._native",
    sources=[(KERNELS / "native.c").as_posix()],
    depends=[header.as_posix() for header in sorted(KERNELS.glob("*.h"))],
    extra_compile_args=["-O3", "-fno-wrapv", "-Wno-psabi", "-g0"],
    # A user without a compiler gets the torch path. A wheel for others must have the kernel.
    optional="CIBUILDWHEEL" not in os.environ,
)
setup(ext_modules=[kernel], cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython})
