# A test that ctest lists as skipped, with its reason.
function(longleaf_skipped_test name reason)
  message(WARNING "${name} will not run: ${reason}")
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "DID NOT RUN: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "DID NOT RUN")
endfunction()

# Other folders test for `TARGET cuda_emulator`.
if(NOT LONGLEAF_CUDA OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  longleaf_skipped_test(EveryCudaTest "the emulator needs x86-64, the CUDA toolkit and LONGLEAF_CUDA=ON")
  return()
endif()

add_library(emulated_runtime SHARED
  barriers.cc cluster.cc copies.cc devices.cc graphs.cc grid.cc memory.cc scheduler.cc
  shared_memory.cc state.cc streams.cc tensor_core.cc tma.cc wgmma.cc)
target_include_directories(emulated_runtime PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(emulated_runtime PUBLIC cuda_headers Threads::Threads)
target_compile_options(emulated_runtime PRIVATE -fno-semantic-interposition -fno-plt -fno-strict-aliasing)

add_library(emulated_cublas_lt SHARED cublas_lt.cc)
set_target_properties(emulated_cublas_lt PROPERTIES
  OUTPUT_NAME cublasLt SOVERSION ${CUDAToolkit_VERSION_MAJOR})
target_link_libraries(emulated_cublas_lt PRIVATE emulated_runtime)
target_compile_options(emulated_cublas_lt PRIVATE -O3)

add_library(emulated_nccl SHARED nccl.cc)
set_target_properties(emulated_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
target_link_libraries(emulated_nccl PRIVATE emulated_runtime)

add_library(cuda_emulator INTERFACE)
target_link_libraries(cuda_emulator INTERFACE emulated_runtime emulated_cublas_lt emulated_nccl)
# dlopen returns a library that is already loaded under the name it asks for. So the stand-ins stay
# linked although nothing refers to them, and are found before LD_LIBRARY_PATH is searched.
target_link_options(cuda_emulator INTERFACE LINKER:--no-as-needed LINKER:--disable-new-dtags)

# longleaf_emulate(target): compiles the target's .cu sources as C++, against the emulator. Call it
# in the target's folder, which must not be one that gives the same sources to nvcc.
function(longleaf_emulate target)
  get_target_property(kernels ${target} SOURCES)
  list(FILTER kernels INCLUDE REGEX "\\.cu$")
  set(emulator ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  # A misaligned vector access faults on a GPU, so it does here.
  set(options -include ${emulator}/intrinsics.h -fno-strict-aliasing -Wno-unknown-pragmas
              -Wno-psabi -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${options}")
  target_include_directories(${target} BEFORE PRIVATE ${emulator}/twin)
  target_link_libraries(${target} PUBLIC cuda_emulator)
endfunction()

# longleaf_emulated_library(name SOURCES ... DEPS ...): longleaf_cuda_library, for the emulator.
function(longleaf_emulated_library name)
  longleaf_library(${name} ${ARGN})
  longleaf_emulate(${name})
endfunction()

add_subdirectory(checks)
