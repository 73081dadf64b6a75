# Built for this very processor, as the peer is.
add_executable(machine_limits machine_limits.cc)
target_link_libraries(machine_limits PRIVATE longleaf_cpu)
target_compile_options(machine_limits PRIVATE -march=native -ffp-contract=fast)

add_subdirectory(gpu)
