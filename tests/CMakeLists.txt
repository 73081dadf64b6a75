find_package(GTest REQUIRED)
include(GoogleTest)

add_subdirectory(base)
add_subdirectory(kernels)
add_subdirectory(worker)
add_subdirectory(coordinator)
add_subdirectory(cli)
add_subdirectory(fuzz)
