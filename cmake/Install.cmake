# What `cmake --install` copies, and the Debian package that `cpack` makes of it.
include(GNUInstallDirs)

install(TARGETS longleaf)
# The files import each other as "proto/NAME.proto", so protoc takes -I share/longleaf. The docs and
# the examples look for them in ../proto, as in the checkout.
foreach(folder ${CMAKE_INSTALL_DATADIR}/longleaf ${CMAKE_INSTALL_DOCDIR})
  install(DIRECTORY proto DESTINATION ${folder} FILES_MATCHING PATTERN "*.proto")
endforeach()
install(DIRECTORY docs examples DESTINATION ${CMAKE_INSTALL_DOCDIR}
  PATTERN __pycache__ EXCLUDE
  REGEX "\\.(sh|py)$" PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
# The docs link to the chart. An image is built without it.
install(DIRECTORY deploy/chart DESTINATION ${CMAKE_INSTALL_DOCDIR}/deploy OPTIONAL)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} RENAME copyright)
# xgrammar is compiled in, with the two headers that it brings. picojson's licence is in its header.
set(notices ${CMAKE_INSTALL_DOCDIR}/third-party)
install(FILES ${XGRAMMAR_SOURCE}/LICENSE ${XGRAMMAR_SOURCE}/NOTICE DESTINATION ${notices}/xgrammar)
install(FILES ${XGRAMMAR_SOURCE}/3rdparty/dlpack/LICENSE DESTINATION ${notices}/dlpack)
install(FILES ${XGRAMMAR_SOURCE}/3rdparty/picojson/picojson.h DESTINATION ${notices}/picojson)

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The Longleaf project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Serves language models from CPUs and GPUs")
set(CPACK_PACKAGE_DESCRIPTION
  "A distributed runtime with a gRPC API, OpenAI's HTTP API and Prometheus metrics.")
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
# Libraries are found from the binary. Certificates are for downloading models.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
if(LONGLEAF_CUDA)
  # Loaded on first use, so the same package serves a machine with no GPU.
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS
    "libcublas-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR}, libnccl2")
endif()
include(CPack)
