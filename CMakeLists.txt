cmake_minimum_required(VERSION 3.24)
project(vabs_fast LANGUAGES CXX)

option(VABS_CUDA "Compile the CUDA kernels when nvcc is present" ON)
option(VABS_SIMULATE_CUDA "For tests: add an image path that runs the CUDA kernels on the CPU" OFF)
option(VABS_SANITIZE "Stop at any bad memory access or undefined behaviour: see make test-sanitized" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_STANDARD 17)

# This matches requires-python in pyproject.toml: GPU hosts have Python 3.12.
find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# No -march: kernels carry target attributes and are chosen at run time, so one build runs anywhere.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
pybind11_add_module(_native NO_EXTRAS ${sources})
target_compile_options(_native PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fopenmp-simd;-Wall;-Wextra;-Wno-unknown-pragmas>")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # These releases warn about their own AVX-512 headers.
  target_compile_options(_native PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
endif()

if(VABS_SIMULATE_CUDA OR VABS_SANITIZE)
  target_sources(_native PRIVATE tests/support/image_simulated.cpp)
  target_include_directories(_native PRIVATE csrc/image)
  target_compile_definitions(_native PRIVATE VABS_SIMULATE_CUDA)
endif()

if(VABS_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  # The library's own assertions also see an index that passes a vector's size but not its capacity.
  target_compile_options(_native PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1;-D_GLIBCXX_ASSERTIONS>")
  target_link_options(_native PRIVATE ${sanitizers})
endif()

# On macOS a second OpenMP runtime beside torch's own aborts the process.
if(NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
endif()

if(VABS_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(VABS_CUDA AND CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  set(architectures "$ENV{CUDAARCHS}")
  if(NOT architectures)
    set(architectures 80-real 90)
  endif()
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS csrc/*.cu)
  target_sources(_native PRIVATE ${cuda_sources})
  target_compile_definitions(_native PRIVATE VABS_WITH_CUDA)
  set_target_properties(_native PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY Static)
  message(STATUS "vabs_fast: CUDA kernels for ${architectures}")
else()
  message(STATUS "vabs_fast: CPU kernels only")
endif()
