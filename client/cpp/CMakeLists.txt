add_library(ptc_client STATIC arrays.cc blocks.cc copy_batch.cc environment.cc job.cc)
target_link_libraries(ptc_client PUBLIC ptc_core PRIVATE ptc_gpu ptc_wire ptc_worker_proto)
