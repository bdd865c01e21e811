"""Generated stubs of the Scheduler API. `scheduler_pb2_grpc` needs grpcio."""
