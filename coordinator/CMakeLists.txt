add_subdirectory(text)
longleaf_library(longleaf_call SOURCES call.cc DEPS longleaf_base longleaf_proto_longleaf absl::cord)
add_subdirectory(http)
