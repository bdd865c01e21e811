# ptc_add_proto(TARGET [GRPC] FILES paths... [LINKS targets...])
# Compiles .proto files under this folder: their messages, or with GRPC their services.
function(ptc_add_proto target)
  cmake_parse_arguments(arg "GRPC" "" "FILES;LINKS" ${ARGN})
  set(out ${PROJECT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${out})
  if(arg_GRPC)
    set(suffix grpc.pb)
    set(generator --grpc_out=${out} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN})
    list(APPEND arg_LINKS PkgConfig::GRPC)
  else()
    set(suffix pb)
    set(generator --cpp_out=${out})
  endif()
  foreach(file ${arg_FILES})
    string(REGEX REPLACE "proto$" ${suffix} stem ${out}/${file})
    add_custom_command(OUTPUT ${stem}.cc ${stem}.h DEPENDS ${file}
      COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} ${generator} ${file})
    list(APPEND sources ${stem}.cc)
  endforeach()
  add_library(${target} STATIC ${sources})
  target_include_directories(${target} SYSTEM PUBLIC ${out})
  target_link_libraries(${target} PUBLIC protobuf::libprotobuf ${arg_LINKS})
  target_compile_options(${target} PRIVATE -w -O1)
endfunction()

ptc_add_proto(ptc_worker_proto FILES ptc/v1/worker.proto)
ptc_add_proto(ptc_dataset_proto FILES ptc/v1/dataset.proto)
ptc_add_proto(ptc_sources_proto FILES ptc/v1/sources.proto ptc/v1/dataset_peer.proto)
ptc_add_proto(ptc_dataset_grpc GRPC FILES ptc/v1/dataset_peer.proto LINKS ptc_sources_proto)
ptc_add_proto(ptc_scheduler_proto FILES ptc/v1/scheduler.proto LINKS ptc_dataset_proto)
ptc_add_proto(ptc_scheduler_grpc GRPC FILES ptc/v1/scheduler.proto LINKS ptc_scheduler_proto)
ptc_add_proto(ptc_daemon_proto FILES ptc/v1/records.proto ptc/v1/peer.proto
  LINKS ptc_scheduler_proto)
ptc_add_proto(ptc_peer_grpc GRPC FILES ptc/v1/peer.proto LINKS ptc_daemon_proto)
ptc_add_proto(ptc_etcd_proto FILES etcd/etcd.proto)
ptc_add_proto(ptc_etcd_grpc GRPC FILES etcd/etcd.proto LINKS ptc_etcd_proto)

add_library(ptc_wire STATIC connection.cc)
target_link_libraries(ptc_wire PUBLIC ptc_absl protobuf::libprotobuf)

# The Python package imports the worker messages from its own folder.
set(python_out ${PROJECT_SOURCE_DIR}/client/python/ptc/_proto)
add_custom_command(OUTPUT ${python_out}/worker_pb2.py DEPENDS ptc/v1/worker.proto
  COMMAND ${CMAKE_COMMAND} -E make_directory ${python_out}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR}/ptc/v1 --python_out=${python_out}
          --pyi_out=${python_out} worker.proto)
add_custom_target(ptc_python_proto ALL DEPENDS ${python_out}/worker_pb2.py)
