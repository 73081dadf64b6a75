add_subdirectory(rank)
add_subdirectory(engine)
add_subdirectory(server)
