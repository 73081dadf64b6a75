# The binary, with the CUDA back end on the emulator.
if(TARGET longleaf_cuda_emulated)
  add_executable(longleaf_emulated ${PROJECT_SOURCE_DIR}/cli/main.cc)
  target_link_libraries(longleaf_emulated PRIVATE longleaf_cli longleaf_cuda_emulated)
endif()
