# The asm strings in ptx.cuh and hopper.cuh never run without a GPU, so this compiles a probe with
# them and with CuTe's, and compares the machine code byte for byte.
foreach(architecture ${ARCHITECTURES})
  execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
    ${NVCC} -std=c++20 -DNDEBUG --expt-relaxed-constexpr -cubin -arch=${architecture} -I${ROOT}
    -isystem ${CUTLASS} ${CMAKE_CURRENT_LIST_DIR}/${PROBE}.cu -o ${PROBE}.cubin)
  foreach(kernel Ours Cute SwappedOperands DroppedTranspose)
    execute_process(COMMAND ${READELF} -x .text.${kernel} ${PROBE}.cubin
      OUTPUT_VARIABLE dump ERROR_QUIET)
    string(REGEX MATCHALL "\n  0x[^\n]*" ${kernel} "${dump}")
    if("${${kernel}}" STREQUAL "")
      message(FATAL_ERROR "${architecture}: found no code for ${kernel}")
    endif()
  endforeach()
  if(NOT "${Ours}" STREQUAL "${Cute}")
    message(FATAL_ERROR "${architecture}: our wrappers and CuTe's compile to different code")
  endif()
  if("${SwappedOperands}" STREQUAL "${Cute}" OR "${DroppedTranspose}" STREQUAL "${Cute}")
    message(FATAL_ERROR "${architecture}: a planted bug went unnoticed")
  endif()
endforeach()
