"""Builds vabs_fast._native through CMake. Everything else is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        module = Path(self.get_ext_fullpath(ext.name)).resolve()
        configure = [
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={module.parent}",
            *os.environ.get("CMAKE_ARGS", "").split(),
        ]
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(os.cpu_count() or 1)
        compiler = os.environ.get("CXX", "").split()[:1] or ["c++", "g++", "clang++"]
        if not any(map(shutil.which, compiler)):
            sys.exit("vabs_fast needs a C++ compiler: apt install g++, or xcode-select --install on a Mac")
        subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", self.build_temp, *configure], check=True)
        subprocess.run(["cmake", "--build", self.build_temp, "--parallel", jobs], check=True)


setup(ext_modules=[Extension("vabs_fast._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
