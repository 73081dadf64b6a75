# An object library, so that a binary can link it or the tests' emulated twin in any order.
if(NOT LONGLEAF_CUDA)
  add_library(longleaf_cuda OBJECT absent.cc)
  target_link_libraries(longleaf_cuda PUBLIC longleaf_kernels)
  return()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc *.cu)
list(REMOVE_ITEM sources absent.cc)
set(hopper_sources ${sources})
list(FILTER hopper_sources INCLUDE REGEX "_sm90\\.cu$")
list(FILTER sources EXCLUDE REGEX "_sm90\\.cu$")

longleaf_cuda_objects(longleaf_cuda ${sources})
target_link_libraries(longleaf_cuda PUBLIC longleaf_kernels)
# tests/kernels builds the same sources for the emulator.
set_target_properties(longleaf_cuda PROPERTIES ALL_SOURCES "${sources};${hopper_sources}")

# These kernels use instructions that only sm_90a has.
if(hopper_sources)
  longleaf_cuda_objects(longleaf_cuda_sm90 ${hopper_sources})
  target_link_libraries(longleaf_cuda_sm90 PUBLIC longleaf_kernels)
  set_target_properties(longleaf_cuda_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(longleaf_cuda INTERFACE $<TARGET_OBJECTS:longleaf_cuda_sm90>)
  add_dependencies(longleaf_cuda longleaf_cuda_sm90)
endif()
