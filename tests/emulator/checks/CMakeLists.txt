longleaf_test(emulator_test
  SOURCES hopper_test.cc libraries_test.cc runtime_test.cc simt_test.cc DEPS emulator_test_kernels)
longleaf_emulated_library(emulator_test_kernels
  SOURCES hopper_kernels.cu kernels.cu ${PROJECT_SOURCE_DIR}/kernels/cuda/tensor_map.cc
  DEPS absl::statusor absl::str_format)

if(DEFINED ENV{LONGLEAF_VENV})
  set(venv $ENV{LONGLEAF_VENV})
else()
  set(venv $ENV{HOME}/.cache/longleaf/venv)
endif()
file(GLOB packaged ${venv}/lib/python*/site-packages/cutlass_library/source/include)
find_path(CUTLASS_INCLUDE_DIR cute/atom/mma_traits_sm80.hpp HINTS ${packaged})
if(NOT CUTLASS_INCLUDE_DIR)
  longleaf_skipped_test(CuteOracle "build with ./dev build, or set CUTLASS_INCLUDE_DIR")
  return()
endif()

add_executable(cute_layout_test cute_layout_test.cu)
longleaf_emulate(cute_layout_test)
target_include_directories(cute_layout_test SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
foreach(directory ${CUDAToolkit_INCLUDE_DIRS})
  target_include_directories(cute_layout_test SYSTEM PRIVATE ${directory}/cccl)
endforeach()
target_link_libraries(cute_layout_test PRIVATE emulator_test_kernels GTest::gtest_main)
target_compile_options(cute_layout_test PRIVATE -O0)
gtest_discover_tests(cute_layout_test DISCOVERY_MODE PRE_TEST)

function(compare_machine_code name probe architectures)
  add_test(NAME CuteOracle.${name} COMMAND ${CMAKE_COMMAND}
    -DNVCC=${CMAKE_CUDA_COMPILER} -DREADELF=${CMAKE_READELF} -DROOT=${PROJECT_SOURCE_DIR}
    -DCUTLASS=${CUTLASS_INCLUDE_DIR} -DPROBE=${probe} "-DARCHITECTURES=${architectures}"
    -P ${CMAKE_CURRENT_SOURCE_DIR}/compare_machine_code.cmake)
endfunction()
compare_machine_code(MachineCode machine_code_probe "sm_80;sm_90")
compare_machine_code(HopperMachineCode hopper_machine_code_probe sm_90a)
