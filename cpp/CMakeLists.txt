cmake_minimum_required(VERSION 3.19)

# Before `project`, which would look for a compiler. The handler needs POSIX threads and dlopen.
if(WIN32 OR CMAKE_HOST_WIN32 OR CMAKE_SYSTEM_NAME STREQUAL "Windows")
  message(FATAL_ERROR "torch2jax does not build on Windows. Install it inside WSL 2, "
                      "the Windows Subsystem for Linux, where JAX also supports CUDA.")
endif()

project(torch2jax LANGUAGES CXX)

option(TORCH2JAX_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# Finds a package's folder without importing it: its own dependencies may be absent.
function(find_python_package name result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; s = u.find_spec('${name}'); print(s.submodule_search_locations[0] if s else '')"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(jaxlib JAXLIB)
find_python_package(tvm_ffi TVM_FFI)
find_python_package(torch TORCH)
find_path(XLA_INCLUDE xla/ffi/api/ffi.h PATHS "${JAXLIB}/include" NO_DEFAULT_PATH REQUIRED)
# Without build isolation torch's copy serves. conda keeps it beside Python's own headers.
find_path(DLPACK_INCLUDE dlpack.h
  PATHS "${TVM_FFI}/include/dlpack" "${TVM_FFI}/3rdparty/dlpack/include/dlpack" "${TORCH}/include/ATen"
        "${Python_INCLUDE_DIRS}/../ATen"
  NO_DEFAULT_PATH REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.metadata as m; print(m.version('jaxlib'))"
  OUTPUT_VARIABLE JAXLIB_VERSION OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

pybind11_add_module(_native handler.cc)
find_package(Threads REQUIRED)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_features(_native PRIVATE cxx_std_17)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_compile_definitions(_native PRIVATE JAXLIB_VERSION="${JAXLIB_VERSION}")
target_include_directories(_native SYSTEM PRIVATE "${XLA_INCLUDE}" "${DLPACK_INCLUDE}")

if(TORCH2JAX_SANITIZE)
  target_compile_options(_native PRIVATE
    -g -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(_native PRIVATE -fsanitize=address,undefined)
endif()

install(TARGETS _native LIBRARY DESTINATION torch2jax)
