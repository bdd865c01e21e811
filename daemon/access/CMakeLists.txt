add_library(ptc_access STATIC unix_user.cc)
target_link_libraries(ptc_access PUBLIC ptc_absl)
