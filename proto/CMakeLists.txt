# longleaf_proto(name [SERVICE] DEPS ...): longleaf_proto_NAME has the messages of NAME.proto, and
# longleaf_grpc_NAME its service.
function(longleaf_proto name)
  cmake_parse_arguments(ARG "SERVICE" "" "DEPS" ${ARGN})
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set(outputs ${stem}.pb.cc ${stem}.pb.h)
  set(flags --cpp_out=${PROJECT_BINARY_DIR})
  if(ARG_SERVICE)
    list(APPEND outputs ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
    list(APPEND flags --grpc_out=${PROJECT_BINARY_DIR} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN})
  endif()
  add_custom_command(OUTPUT ${outputs} DEPENDS ${name}.proto WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    COMMAND protobuf::protoc -I. ${flags} proto/${name}.proto)

  longleaf_library(longleaf_proto_${name} SOURCES ${stem}.pb.cc DEPS protobuf::libprotobuf ${ARG_DEPS})
  target_include_directories(longleaf_proto_${name} SYSTEM PUBLIC ${PROJECT_BINARY_DIR})
  if(ARG_SERVICE)
    longleaf_library(longleaf_grpc_${name} SOURCES ${stem}.grpc.pb.cc
      DEPS longleaf_proto_${name} PkgConfig::grpc)
    # Stubs only forward calls, and take long to optimise.
    target_compile_options(longleaf_grpc_${name} PRIVATE -O0)
  endif()
endfunction()

longleaf_proto(health)
longleaf_proto(reflection)
longleaf_proto(sampling)
longleaf_proto(stored_context)
longleaf_proto(longleaf SERVICE DEPS longleaf_proto_sampling)
longleaf_proto(worker SERVICE DEPS longleaf_proto_sampling)
longleaf_proto(rank SERVICE)

longleaf_library(longleaf_protocol SOURCES protocol.cc DEPS longleaf_base PkgConfig::xxhash)
longleaf_library(longleaf_channel SOURCES channel.cc listener.cc
  DEPS longleaf_base longleaf_proto_health ${GRPC_REFLECTION_LIBRARY} PkgConfig::grpc PkgConfig::crypto)
