add_library(ptc_admin STATIC
  administration.cc
  drain.cc
  operations.cc
)
target_link_libraries(ptc_admin PUBLIC ptc_coordinator)
