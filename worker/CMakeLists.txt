add_subdirectory(rank)
add_subdirectory(engine)
