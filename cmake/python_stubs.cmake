# Generates the Python package's messages, in its own folders.
find_program(GRPC_PYTHON_PLUGIN grpc_python_plugin REQUIRED)
set(protos ${PROJECT_SOURCE_DIR}/proto)
set(python ${PROJECT_SOURCE_DIR}/client/python)

add_custom_command(OUTPUT ${python}/ptc/_proto/worker_pb2.py DEPENDS ${protos}/ptc/v1/worker.proto
  COMMAND protobuf::protoc -I ${protos}/ptc/v1 --python_out=${python}/ptc/_proto
          --pyi_out=${python}/ptc/_proto worker.proto)

# Stubs of the public API are named ptc.v1 wherever they are generated, and the package would hide
# a user's own. So it has them.
add_custom_command(OUTPUT ${python}/ptc/v1/scheduler_pb2.py
  DEPENDS ${protos}/ptc/v1/scheduler.proto ${protos}/ptc/v1/dataset.proto
  COMMAND protobuf::protoc -I ${protos} --python_out=${python} --pyi_out=${python}
          ptc/v1/scheduler.proto ptc/v1/dataset.proto
  COMMAND protobuf::protoc -I ${protos} --grpc_out=${python}
          --plugin=protoc-gen-grpc=${GRPC_PYTHON_PLUGIN} ptc/v1/scheduler.proto)

add_custom_target(ptc_python_stubs ALL
  DEPENDS ${python}/ptc/_proto/worker_pb2.py ${python}/ptc/v1/scheduler_pb2.py)
