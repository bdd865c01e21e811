"""Generated stubs of the Scheduler API. `scheduler_pb2_grpc` and `channel` need grpcio."""
