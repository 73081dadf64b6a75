# An object library, so that a binary can link it or the tests' emulated twin in any order.
if(NOT LONGLEAF_CUDA)
  add_library(longleaf_cuda OBJECT absent.cc)
  target_link_libraries(longleaf_cuda PUBLIC longleaf_kernels)
  return()
endif()

# tests/kernels builds the same list for the emulator.
add_library(longleaf_cuda OBJECT
  collective_kernels.cu communicator.cc cuda_backend.cc cuda_collective.cc device.cc
  exact_product.cu graphs.cc library_product.cc lockstep.cc router.cu row_ops.cu sampler.cu
  weights.cc
  kv/attention.cu kv/index.cu kv/memory.cc kv/pinned_pool.cc kv/plan.cu kv/retrieved.cu
  kv/selection.cu kv/upkeep.cu kv/visits.cu kv/write.cu paged_kv.cc
)
target_link_libraries(longleaf_cuda PUBLIC longleaf_kernels cuda_headers CUDA::cudart_static)
# Warning 2810 takes every assignment to an absl::Status for a discarded result.
target_compile_options(longleaf_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-diag-suppress=2810;-Xptxas=--warn-on-spills>")
# A kernel that spills registers fails a developer's build, but not a user's with another toolkit.
if(LONGLEAF_TESTS)
  target_compile_options(longleaf_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warning-as-error>")
endif()
# clang-tidy cannot read nvcc's command lines; it lints these sources in their emulated build.
set_target_properties(longleaf_cuda PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
