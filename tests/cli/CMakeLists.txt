add_executable(hub_probe hub_probe.cc)
target_link_libraries(hub_probe PRIVATE longleaf_hub)

longleaf_test(command_test SOURCES cgroup_test.cc command_test.cc DEPS longleaf_command longleaf_cpu)
