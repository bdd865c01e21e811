# The least versions are Debian 12's, except libfuse's, where Ubuntu 22.04's will do.
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(absl REQUIRED)
# Its own version file accepts only an exact match.
if(absl_VERSION AND absl_VERSION VERSION_LESS 20220623)
  message(FATAL_ERROR "abseil ${absl_VERSION} is too old; 20220623 or later is needed")
endif()
find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(OpenSSL 3.0 REQUIRED)
find_package(Protobuf 3.21 REQUIRED)
find_package(spdlog 1.10 REQUIRED)
find_package(SQLite3 REQUIRED)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)
find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)
find_library(UNISTRING unistring REQUIRED)
pkg_check_modules(FUSE3 REQUIRED IMPORTED_TARGET fuse3>=3.10)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc++>=1.51)
pkg_check_modules(HTTPLIB REQUIRED IMPORTED_TARGET cpp-httplib>=0.11)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET prometheus-cpp-core)
pkg_check_modules(RAPIDJSON REQUIRED IMPORTED_TARGET RapidJSON)
pkg_check_modules(RE2 REQUIRED IMPORTED_TARGET re2)
pkg_check_modules(SYSTEMD REQUIRED IMPORTED_TARGET libsystemd)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash>=0.8)
if(Protobuf_VERSION VERSION_GREATER_EQUAL 4.22)
  # These use abseil, which CMake's module leaves out.
  pkg_check_modules(PROTOBUF REQUIRED IMPORTED_TARGET protobuf)
  target_link_libraries(protobuf::libprotobuf INTERFACE PkgConfig::PROTOBUF)
endif()

# The parts of abseil that all folders use.
add_library(ptc_absl INTERFACE)
target_link_libraries(ptc_absl INTERFACE
  absl::btree absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::inlined_vector
  absl::random_random absl::span absl::status absl::statusor absl::str_format absl::strings
  absl::synchronization absl::time)
